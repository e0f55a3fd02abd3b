// The Planning page: a cost forecast, the required capacity, and proposed output limits.

import { coalesceCalls, getJson } from "../api.js";
import {
  createCard,
  createErrorNotice,
  createField,
  createHeading,
  createNumberInput,
  createSelect,
  createTable,
  createTile,
  h,
  requireValidInputs,
  setChildren,
} from "../dom.js";
import { createFilterSelects, parseFilter } from "../filters.js";
import { formatCount, formatDuration, formatInteger, formatMoney, formatSignificant } from "../format.js";

const SUBTITLE = "What your traffic will cost, what it needs, and which output limits to set.";
const CURRENCY_OPTIONS = Intl.supportedValuesOf("currency").map((code) => [code, code]);
const SOURCE_OPTIONS = [
  ["records", "From the records"],
  ["typed", "From typed figures"],
];
const CAPACITY_METHOD =
  "Each row assumes that every call has its input, output and latency. " +
  "KV tokens are input plus output, times the concurrent requests rounded up.";
const FRACTIONAL_FIELD_NAMES = ["input_price", "output_price", "latency", "per_minute"];

// A field without an `initialValue` is optional.
const WHAT_IF_FIELDS = [
  { name: "new_input", label: "What if input were", hint: "Tokens a call" },
  { name: "new_output", label: "What if output were", hint: "Tokens a call" },
];
const TOKEN_COUNT_FIELDS = [
  { name: "input", label: "Input tokens", initialValue: 3000 },
  { name: "output", label: "Output tokens", initialValue: 800 },
];
const KV_CACHE_FIELD = { name: "kv_tokens", label: "KV cache", hint: "Tokens, if you host it" };

const buildPriceFields = (inputPrice, outputPrice) => [
  { name: "input_price", label: "Input price", initialValue: inputPrice, hint: "Per million tokens" },
  { name: "output_price", label: "Output price", initialValue: outputPrice, hint: "Per million tokens" },
  { name: "currency", label: "Currency", initialValue: "USD", hint: "Of these prices" },
];

function buildForm(...fields) {
  return { fields, values: Object.fromEntries(fields.map((field) => [field.name, field.initialValue])) };
}

// The form values and the selected source are module state, so that they survive a change of filter or page.
const forecastCalculator = {
  endpoint: "forecast",
  title: "Cost forecast",
  renderResult: renderForecast,
  selectedSource: "records",
  forms: {
    typed: buildForm(
      { name: "calls", label: "Calls a day", initialValue: 100_000 },
      ...TOKEN_COUNT_FIELDS,
      ...buildPriceFields(10, 30),
      ...WHAT_IF_FIELDS,
    ),
    records: buildForm({ name: "calls", label: "Calls a day" }, ...buildPriceFields(), ...WHAT_IF_FIELDS),
  },
};
const capacityCalculator = {
  endpoint: "capacity",
  title: "Capacity",
  renderResult: renderCapacity,
  selectedSource: "records",
  forms: {
    typed: buildForm(
      { name: "per_minute", label: "Calls a minute", initialValue: 600 },
      ...TOKEN_COUNT_FIELDS,
      { name: "latency", label: "Latency", initialValue: 4, hint: "Seconds" },
      KV_CACHE_FIELD,
    ),
    records: buildForm({ name: "per_minute", label: "Calls a minute" }, KV_CACHE_FIELD),
  },
};

export async function renderPage(query) {
  const choices = await getJson("choices");
  const filter = choices.last ? parseFilter(query) : null;
  const cards = await Promise.all([
    renderCalculator(forecastCalculator, filter),
    renderCalculator(capacityCalculator, filter),
    filter ? getJson("advice", filter).then(renderAdvice) : renderAdvice([]),
  ]);
  const filterSelects = filter && createFilterSelects("planning", filter, choices);
  return h("div.stack", {}, createHeading("Planning", SUBTITLE, filterSelects), cards);
}

/** Returns a card whose result updates with its fields. `filter` is null if there are no records. */
async function renderCalculator(calculator, filter) {
  const { endpoint, title, forms, renderResult } = calculator;
  const formElement = h("div.fields");
  const resultElement = h("div.stack", { ariaLive: "polite" });
  let source = filter ? calculator.selectedSource : "typed";

  const refreshResult = coalesceCalls(async () => {
    const { values } = forms[source];
    try {
      requireValidInputs(formElement);
      const result = await getJson(`${endpoint}/${source}`, source === "records" ? { ...filter, ...values } : values);
      setChildren(resultElement, renderResult(result));
    } catch (error) {
      setChildren(resultElement, createErrorNotice(error.message));
    }
  });

  function refreshForm() {
    const { fields, values } = forms[source];
    const fieldElements = fields.map((field) => renderField(field, values, `${endpoint}-${source}`, source, refreshResult));
    setChildren(formElement, fieldElements);
    return refreshResult();
  }

  function selectSource(newSource) {
    source = newSource;
    calculator.selectedSource = newSource;
    refreshForm();
  }

  await refreshForm();
  const sourceSelect = filter && createSelect(SOURCE_OPTIONS, source, selectSource, { ariaLabel: `${title} source` });
  return createCard(title, sourceSelect, formElement, resultElement);
}

function renderField({ name, label, initialValue, hint }, values, formId, source, onChange) {
  const setValue = (value) => {
    values[name] = value;
    onChange();
  };
  if (name === "currency") return createField(label, createSelect(CURRENCY_OPTIONS, values[name], setValue), hint);
  const input = createNumberInput(values[name], setValue, {
    id: `${formId}-${name}`,
    min: name === KV_CACHE_FIELD.name ? 1 : 0,
    required: initialValue != null,
    placeholder: source === "records" && name !== KV_CACHE_FIELD.name ? "as recorded" : "",
    step: FRACTIONAL_FIELD_NAMES.includes(name) ? "any" : 1,
  });
  return createField(label, input, hint);
}

const formatInputOutput = ({ input, output }) => `${formatInteger(input)} in, ${formatInteger(output)} out`;

function renderForecast(forecast) {
  if (forecast.calls == null) {
    return h("p.notice", {}, "The records cover under an hour. Type the calls a day to get a forecast.");
  }
  const { currency, changed } = forecast;
  const tiles = [
    createTile("A call", formatMoney(forecast.per_call, currency), formatInputOutput(forecast)),
    createTile("A day", formatMoney(forecast.per_day, currency), `${formatInteger(forecast.calls)} calls`),
    createTile("A month", formatMoney(forecast.per_month, currency), "30 days"),
  ];
  if (changed?.saving < 0) {
    tiles.push(createTile("Extra a day", formatMoney(-changed.saving, currency), formatInputOutput(changed)));
  } else if (changed) {
    tiles.push(createTile("Saved a day", formatMoney(changed.saving, currency), formatInputOutput(changed)));
  }
  const unpricedCalls = formatCount(forecast.unknown_calls, "recorded call");
  const warning = `The price of ${unpricedCalls} is unknown, so this is a lower bound. Type prices to include them.`;
  return [h("div.tiles", {}, tiles), forecast.unknown_calls > 0 && h("p.notice", {}, warning)];
}

function renderCapacity({ per_minute: callsPerMinute, levels, slots }) {
  const columns = [
    "Call",
    "#Input",
    "#Output",
    "#Latency",
    "#Concurrent requests",
    "#Tokens a minute",
    "#KV tokens needed",
    "#Requests that fit the cache",
  ];
  const rows = Object.entries(levels).map(([name, level]) => [
    name === "mean" ? "Mean" : name.toUpperCase(),
    formatInteger(level.input),
    formatInteger(level.output),
    formatDuration(level.latency),
    h("b", {}, formatSignificant(level.concurrent)),
    h("b", {}, formatInteger(level.tokens_per_minute)),
    formatInteger(level.kv_tokens),
    formatInteger(level.fit_in_cache),
  ]);
  const slotAdvice = slots == null ? "" : ` With ${formatCount(slots, "slot")}, 99% of requests find one free.`;
  const caption =
    callsPerMinute == null
      ? "Type the calls a minute."
      : `At ${formatSignificant(callsPerMinute)} calls a minute.${slotAdvice}`;
  return [
    createTable(columns, rows),
    h("small", {}, caption, " ", CAPACITY_METHOD),
  ];
}

function renderAdvice(adviceList) {
  const columns = ["Task", "#Calls", "#Cut replies", "#Limit", "#P99 length", "#Proposed", "Advice"];
  const rows = adviceList.map((advice) => [
    advice.task ? h("span.wrap", {}, advice.task) : h("span.muted", {}, "untagged"),
    formatInteger(advice.calls),
    formatInteger(advice.cut_replies),
    formatInteger(advice.limit),
    formatInteger(advice.p99),
    h("b", {}, formatInteger(advice.proposed)),
    h("p.sentence", {}, advice.message),
  ]);
  const hint = "Advice comes from recorded replies. Give calls a tag named task to get a limit for each kind of work.";
  const content = rows.length ? createTable(columns, rows) : h("p.muted", {}, hint);
  return createCard("Output limits", "from the real lengths of replies", content);
}
