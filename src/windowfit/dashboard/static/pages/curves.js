// The Curves page: compares saved runs of `windowfit curve`.

import { getJson } from "../api.js";
import { createChart, createSwatch, getSeriesColor } from "../charts.js";
import {
  createBadge,
  createCard,
  createEmptyState,
  createErrorNotice,
  createHeading,
  createNotice,
  createSnippet,
  createTable,
  h,
  parseInlineCode,
} from "../dom.js";
import {
  formatCompact,
  formatCount,
  formatDuration,
  formatInteger,
  formatIntegerPercent,
  formatLabel,
  formatMoney,
  formatPercent,
  formatTimestamp,
  MISSING_VALUE,
} from "../format.js";
import { reloadPageWhen } from "../navigation.js";

const SUBTITLE = "How small a budget can be before answers suffer.";
const DEFAULT_SELECTED_RUN_COUNT = 2;
const FRACTION_OPTIONS = { formatValue: formatPercent, formatTick: formatIntegerPercent, axisMax: 1 };
const MEASURES = [
  { name: "accuracy", title: "Accuracy", ...FRACTION_OPTIONS },
  { name: "evidence", title: "Evidence kept", ...FRACTION_OPTIONS },
  { name: "citations", title: "Citation hits", ...FRACTION_OPTIONS },
  { name: "p95_latency", title: "P95 latency", formatValue: formatDuration },
  { name: "input_tokens", title: "Input tokens", formatValue: formatInteger, formatTick: formatCompact },
];

export async function renderPage(query) {
  const { runs: savedRuns, unreadable, snippets, failure_descriptions: descriptions } = await getJson("curves");
  const heading = createHeading("Curves", SUBTITLE);
  const errors = Object.entries(unreadable).map(([fileName, reason]) => createErrorNotice(`${fileName}: ${reason}`));
  if (!savedRuns.length) return h("div.stack", {}, heading, errors, renderNoRuns(snippets));

  const runs = savedRuns.map(addDisplayFields);
  const defaultKeys = runs.slice(0, DEFAULT_SELECTED_RUN_COUNT).map((run) => run.key);
  const selectedKeys = query.has("run") ? query.getAll("run") : defaultKeys;
  const selectedRuns = runs.filter((run) => selectedKeys.includes(run.key));
  const columns = ["Run", "Section", "Model", "#Cases", "#Recommended", "#Created"];
  const rows = runs.map((run, index) => renderRunRow(run, index, selectedRuns));
  const charts = [MEASURES.map((measure) => renderComparison(selectedRuns, measure)), renderCostCharts(selectedRuns)];
  return h(
    "div.stack",
    {},
    heading,
    errors,
    createCard("Saved runs", "Select those to compare", createTable(columns, rows)),
    h("div.split.thirds", {}, charts),
    h("div.split", {}, selectedRuns.map((run) => renderRunCard(run, descriptions))),
  );
}

function addDisplayFields(run, index, runs) {
  const hasDuplicateName = runs.some((otherRun) => otherRun !== run && otherRun.name === run.name);
  const label = hasDuplicateName ? `${run.name}, ${formatTimestamp(run.created)}` : run.name;
  return { ...run, key: `${run.name}@${run.created}`, label, color: getSeriesColor(index) };
}

function selectRuns(runs) {
  // An empty key distinguishes an empty selection from the default one.
  const keys = runs.length ? runs.map((run) => run.key) : [""];
  location.hash = `#curves?${new URLSearchParams(keys.map((key) => ["run", key]))}`;
}

function renderRunRow(run, index, selectedRuns) {
  const otherRuns = selectedRuns.filter((selectedRun) => selectedRun !== run);
  const onchange = (event) => selectRuns(event.target.checked ? [...otherRuns, run] : otherRuns);
  const checkbox = h("input", { type: "checkbox", id: `run-${index}`, checked: selectedRuns.includes(run), onchange });
  return [
    h("label.row.single-line", {}, checkbox, createSwatch(run.color), h("span.wrap", {}, run.name)),
    formatLabel(run.section),
    h("span.wrap", {}, run.model),
    formatInteger(run.cases),
    run.recommended == null ? "none" : h("b", {}, formatInteger(run.recommended)),
    formatTimestamp(run.created),
  ];
}

/** A measurement is a number, or an interval {value, low, high}. */
function buildSeries(run, measureName, budgets) {
  const measurements = budgets.map((budget) => run.points.find((point) => point.budget === budget)?.[measureName]);
  return {
    name: run.label,
    color: run.color,
    values: measurements.map((measurement) => (measurement == null ? null : Number(measurement.value ?? measurement))),
    low: measurements.map((measurement) => measurement?.low),
    high: measurements.map((measurement) => measurement?.high),
  };
}

/** Returns one chart for each currency, because amounts in different currencies cannot share an axis. */
function renderCostCharts(runs) {
  return [...Map.groupBy(runs, (run) => run.currency)].map(([currency, currencyRuns]) =>
    renderComparison(currencyRuns, {
      name: "cost",
      title: currency ? `Cost of a call, ${currency}` : "Cost of a call",
      formatValue: (value) => formatMoney(value, currency),
      formatTick: formatCompact,
    }),
  );
}

function renderComparison(runs, { name, title, ...chartOptions }) {
  const measuredRuns = runs.filter((run) => run.points.some((point) => point[name] != null));
  if (!measuredRuns.length) return null;
  const uniqueBudgets = new Set(measuredRuns.flatMap((run) => run.points.map((point) => point.budget)));
  const budgets = [...uniqueBudgets].sort((left, right) => left - right);
  const seriesList = measuredRuns.map((run) => buildSeries(run, name, budgets));
  const chart = createChart({
    title,
    xAxisName: "budget",
    labels: budgets.map(formatInteger),
    seriesList,
    highlightedIndex: runs.length === 1 ? budgets.indexOf(runs[0].recommended) : -1,
    ...chartOptions,
  });
  const hasIntervals = seriesList.some((series) => series.low.some((value) => value != null));
  return createCard(title, hasIntervals && "with 95% interval", chart);
}

const countFailures = (point) => point.failures?.reduce((total, group) => total + group.count, 0);

function renderRunCard(run, descriptions) {
  const rows = run.points.map((point) => {
    const quality = point[run.quality];
    return [
      [formatInteger(point.budget), " ", point.budget === run.recommended && createBadge("recommended", "good")],
      formatPercent(quality?.value),
      quality ? h("small", {}, `${formatPercent(quality.low)} to ${formatPercent(quality.high)}`) : MISSING_VALUE,
      formatMoney(point.cost, run.currency),
      formatInteger(countFailures(point)),
      formatInteger(point.refused),
    ];
  });
  return createCard(
    run.label,
    [formatCount(run.cases, "case"), run.floor != null && ` · minimum quality ${formatPercent(run.floor)}`],
    createNotice(run.reason, run.recommended == null ? "warn" : "good"),
    run.notes.map((text) => h("small", {}, parseInlineCode(text))),
    createTable(["Budget", `#${formatLabel(run.quality)}`, "#95% interval", "#Cost", "#Failed", "#Refused"], rows),
    renderFailures(run, descriptions),
  );
}

function renderFailures(run, descriptions) {
  if (run.points.some((point) => point.failures == null)) {
    return h("small", {}, "This run was saved without its failed cases. Run it again to list them.");
  }

  function renderGroup({ reason, count, cases }) {
    const remainder = count > cases.length && ` and ${formatInteger(count - cases.length)} more`;
    return h("p.text", {}, h("b", {}, `${formatLabel(descriptions[reason])}: `), cases.join(", "), remainder);
  }

  function renderPoint(point) {
    const summary = `At ${formatInteger(point.budget)}: ${formatCount(countFailures(point), "case")}`;
    const isOpen = point.budget === run.recommended;
    return h("details.entry", { open: isOpen }, h("summary", {}, summary), point.failures.map(renderGroup));
  }

  const failedPoints = run.points.filter(countFailures);
  if (!failedPoints.length) return h("small", {}, "No case failed at any budget.");
  return [
    h("h3.wrap", {}, run.cases_file ? `Failed cases of ${run.cases_file}` : "Failed cases"),
    h("div", {}, failedPoints.map(renderPoint)),
    h("small", {}, parseInlineCode("A saved run has no text. `windowfit curve --failures` prints the questions.")),
  ];
}

function renderNoRuns({ cases, command, directory }) {
  const element = createEmptyState(
    "No curves are saved yet",
    h(
      "p.muted",
      {},
      "A curve runs your cases at several budgets of one section, and recommends the smallest that keeps the quality.",
    ),
    h(
      "div.split",
      {},
      createSnippet("Save your cases as cases.jsonl", cases),
      createSnippet(["Run this in ", h("code", {}, directory)], command),
    ),
    h("p.muted", {}, "It calls no model, and the run appears here."),
  );
  reloadPageWhen(element, async () => (await getJson("curves")).runs.length);
  return element;
}
