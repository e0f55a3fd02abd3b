// The Overview page: tokens, cost, savings, cuts and latency of the recorded calls, with quotas and open alerts.

import { getJson } from "../api.js";
import { createBarList, createChart, getSeriesColor } from "../charts.js";
import { createBadge, createCard, createHeading, createTable, createTile, h, parseInlineCode } from "../dom.js";
import { buildOptions, createFilterSelects, createParameterSelect, parseFilter, renderNoMatches } from "../filters.js";
import {
  formatCompact,
  formatCount,
  formatDuration,
  formatInteger,
  formatLabel,
  formatMoney,
  formatPercent,
  formatPeriodStart,
  formatTotalCost,
  MISSING_VALUE,
} from "../format.js";
import { buildLink } from "../navigation.js";
import { renderNoRecords } from "../no-records.js";
import { choosePeriod, listPeriodRows } from "../overview/periods.js";
import { renderQuotaCard, renderSavingsCard } from "../overview/spending.js";
import { buildSegment, getSectionColor, WINDOW_USE_DEFINITION } from "../sections.js";

const SUBTITLE = "Where the tokens go, what they cost, and what is being cut.";
const FIRST_CURRENCY_COLOR_INDEX = 3;
const PERCENTILE_COLOR_INDEXES = { p50: 1, p95: 0, p99: 5 };

export async function renderPage(query) {
  const filter = parseFilter(query);
  const choices = await getJson("choices");
  if (!choices.last) return h("div.stack", {}, createHeading("Overview", SUBTITLE), renderNoRecords(choices));

  const tagNames = Object.keys(choices.tags);
  const groupTag = query.get("group") ?? chooseDefaultGroupTag(filter, tagNames);
  const period = choosePeriod(filter.since, choices.first);
  const [stats, alerts, sampleWarning, quotas] = await Promise.all([
    getJson("stats", { ...filter, period, group: groupTag }),
    getJson("alerts", { ...filter, since: null }),
    getJson("alerts/sample", { ...filter, since: null }),
    getJson("quotas"),
  ]);
  const filterSelects = createFilterSelects("overview", { ...filter, group: query.get("group") }, choices);
  const heading = createHeading("Overview", SUBTITLE, filterSelects);
  if (!stats.requests) return h("div.stack", {}, heading, renderNoMatches("overview"), renderQuotaCard(quotas));

  return h(
    "div.stack",
    {},
    heading,
    renderTiles(stats),
    renderAlertCard(alerts, sampleWarning),
    renderSavingsCard(stats),
    renderQuotaCard(quotas),
    h("div.split.thirds", {}, renderTimeCharts(stats, period, choices.first)),
    h("div.split.thirds", {}, renderSectionCard(stats), renderCutRateCard(stats, filter), renderOutcomeCard(stats)),
    renderPercentileCard(stats),
    createCard(
      "By model",
      null,
      renderBreakdown("Model", stats, "model", (model) => ({ ...filter, model })),
    ),
    tagNames.length > 0 && renderTagCard(stats, filter, groupTag, tagNames),
  );
}

/** The store's rollups cover one tag or the tenant. A second one needs a full scan, so it is never a default. */
function chooseDefaultGroupTag(filter, tagNames) {
  if (filter.tag != null) {
    const [tagName] = filter.tag.split("=");
    return tagName;
  }
  return !filter.tenant && tagNames.includes("task") ? "task" : null;
}

function describeCost(cost) {
  if (cost.unknown_calls) {
    const unpricedCalls = formatCount(cost.unknown_calls, "unpriced call");
    return cost.known_calls ? `plus ${unpricedCalls}` : unpricedCalls;
  }
  return cost.mean == null ? null : `${formatMoney(cost.mean, cost.currency)} a call`;
}

function renderInputTile({ input_size: inputSize, unreported }) {
  if (!inputSize.count) return createTile("Input tokens", MISSING_VALUE);
  const total = formatCompact(inputSize.total);
  return createTile("Input tokens", unreported ? `~${total}` : total, `${formatInteger(inputSize.mean)} a call`);
}

function renderTiles(stats) {
  const answeredFraction = stats.outcomes.answered / stats.requests;
  return h(
    "div.tiles",
    {},
    createTile("Calls", formatInteger(stats.requests), `${formatPercent(answeredFraction)} answered`),
    createTile("Cost", formatTotalCost(stats.cost), describeCost(stats.cost)),
    renderInputTile(stats),
    createTile("Cache share", formatPercent(stats.cache_share), "of input tokens"),
    createTile("Cut rate", formatPercent(stats.cut_rate), `${formatCount(stats.cut_calls, "call")} cut`),
    createTile("Expansions", formatInteger(stats.expansions), `${formatCount(stats.expanded_calls, "call")} fetched cut text`),
    createTile(
      "P95 latency",
      formatDuration(stats.latency.p95),
      `first token ${formatDuration(stats.first_token.p95)}`,
    ),
  );
}

function renderAlertCard(alerts, sampleWarning) {
  const renderAlert = ({ message, subject, advice }) =>
    h(
      "div.notice.warn",
      {},
      h("strong", {}, message),
      " ",
      h("code", {}, subject),
      h("p", {}, parseInlineCode(advice)),
    );
  let badge = createBadge("none open", "good");
  if (alerts.length) badge = createBadge(`${alerts.length} open`, "warn");
  else if (sampleWarning) badge = createBadge("too few calls");
  const warning = sampleWarning && h("p.muted", {}, parseInlineCode(sampleWarning));
  return createCard("Alerts", ["Last 24 hours", badge], alerts.map(renderAlert), warning);
}

function renderTimeCharts(stats, period, firstCallTime) {
  const rows = listPeriodRows(stats, period, firstCallTime);
  const labels = rows.map((row) => formatPeriodStart(row.key, period));

  function buildSeries(name, colorIndex, getValue) {
    const values = rows.map((row) => (row.requests ? getValue(row) : null));
    return { name, color: getSeriesColor(colorIndex), values };
  }

  function buildPercentileSeries(measure) {
    return Object.entries(PERCENTILE_COLOR_INDEXES).map(([percentile, colorIndex]) =>
      buildSeries(percentile.toUpperCase(), colorIndex, (row) => row[measure][percentile]),
    );
  }

  function renderChartCard(title, seriesList, { emptyText = "No call reported this.", ...options }) {
    const hasData = seriesList.some((series) => series.values.some((value) => value != null));
    const content = hasData
      ? createChart({ title, xAxisName: period, labels, seriesList, ...options })
      : h("p.placeholder", {}, emptyText);
    return createCard(title, `by ${period}`, content);
  }

  const callSeries = [
    buildSeries("Not cut", 0, (row) => row.requests - row.cut_calls),
    buildSeries("Cut", 2, (row) => row.cut_calls),
  ];
  const tokenSeries = [
    buildSeries("Cached input", 1, (row) => row.cached_tokens.total),
    buildSeries("Other input", 0, (row) => Math.max(0, row.input_size.total - row.cached_tokens.total)),
    buildSeries("Output", 5, (row) => row.output_size.total),
  ];
  const costSeries = Object.keys(stats.cost.by_currency).map((currency, index) =>
    buildSeries(currency, FIRST_CURRENCY_COLOR_INDEX + index, (row) => row.cost.by_currency[currency]),
  );
  const countOptions = { isInteger: true, formatValue: formatInteger, formatTick: formatCompact };
  return [
    renderChartCard("Calls", callSeries, { ...countOptions, isStacked: true }),
    renderChartCard("Tokens", tokenSeries, { ...countOptions, isStacked: true }),
    renderChartCard("Cost", costSeries, {
      isStacked: costSeries.length === 1, // Different currencies cannot be added.
      formatValue: formatMoney,
      formatTick: formatCompact,
      emptyText: "These calls have no price.",
    }),
    renderChartCard("Input of a call", buildPercentileSeries("input_size"), countOptions),
    renderChartCard("Time to first token", buildPercentileSeries("first_token"), {
      formatValue: formatDuration,
      emptyText: "No reply was streamed.",
    }),
    renderChartCard("Latency", buildPercentileSeries("latency"), { formatValue: formatDuration }),
  ];
}

/** Returns the rows of a bar list for the positive values of `measure`, largest first. */
function buildSectionRows(statsBySection, measure, formatValue) {
  return Object.entries(statsBySection)
    .map(([section, { [measure]: value }]) => ({
      section,
      name: formatLabel(section),
      value,
      text: formatValue(value),
      color: getSectionColor(section),
    }))
    .filter((row) => row.value > 0)
    .sort((left, right) => right.value - left.value);
}

function renderSectionCard(stats) {
  const rows = buildSectionRows(stats.sections, "mean", formatInteger);
  return createCard("Tokens by section", "mean of a call", createBarList(rows));
}

function renderCutRateCard(stats, filter) {
  const addLink = (row) => ({ ...row, href: buildLink("calls", { ...filter, cut_section: row.section }) });
  const rows = buildSectionRows(stats.cuts, "rate", formatPercent).map(addLink);
  const content = rows.length ? createBarList(rows, 1) : h("p.placeholder", {}, "Nothing was cut.");
  return createCard("Cut rate by section", "share of calls", content);
}

function renderOutcomeCard({ stops, outcomes, requests }) {
  const failures = { ...outcomes };
  delete failures.answered; // The stop reasons subdivide it.
  const getColor = (name) => {
    if (name in failures) return "var(--bad)";
    return ["stop", "tool_call"].includes(name) ? "var(--series-3)" : "var(--series-2)";
  };
  const rows = Object.entries({ ...stops, ...failures })
    .filter(([, callCount]) => callCount > 0)
    .map(([name, callCount]) => buildSegment(name, callCount, getColor(name)));
  return createCard("How calls ended", "calls", createBarList(rows, requests));
}

function renderPercentileCard(stats) {
  const buildRow = (name, { count, mean, p50, p95, p99 }, formatValue) => [
    name,
    formatInteger(count),
    ...[mean, p50, p95, p99].map((value) => formatValue(value)),
  ];
  const rows = [
    buildRow("Input tokens", stats.input_size, formatInteger),
    buildRow("Output tokens", stats.output_size, formatInteger),
    buildRow("Window used", stats.window_use, formatPercent),
    buildRow("Time to first token", stats.first_token, formatDuration),
    buildRow("Latency", stats.latency, formatDuration),
  ];
  const caption = `our own count for ${formatCount(stats.unreported, "call")} that reported no usage`;
  const table = createTable(["Measure", "#Calls", "#Mean", "#P50", "#P95", "#P99"], rows);
  return createCard("Percentiles", stats.unreported > 0 && caption, table, h("small", {}, WINDOW_USE_DEFINITION));
}

function renderTagCard(stats, filter, groupTag, tagNames) {
  const options = buildOptions("Choose a tag", tagNames);
  const select = createParameterSelect("overview", { ...filter, group: groupTag }, "group", "Group by tag", options);
  const buildFilter = (value) => ({ ...filter, tag: `${groupTag}=${value}` });
  return createCard("By tag", select, groupTag && renderBreakdown(groupTag, stats, `tag:${groupTag}`, buildFilter));
}

/** Renders a table of the groups of `grouping`. `buildFilter` returns the filter of the Calls page for the key of a group. */
function renderBreakdown(title, stats, grouping, buildFilter) {
  const renderRow = ({ key, cost, ...group }) => [
    key ? h("a.wrap", { href: buildLink("calls", buildFilter(key)) }, key) : h("span.muted", {}, "none"),
    formatInteger(group.requests),
    formatInteger(group.input_size.p95),
    formatInteger(group.output_size.p95),
    formatPercent(group.cache_share),
    formatPercent(group.cut_rate),
    formatDuration(group.latency.p95),
    [formatTotalCost(cost), cost.known_calls > 0 && cost.unknown_calls > 0 && h("small", {}, " + unknown")],
  ];
  const largestGroups = stats.by[grouping];
  const groupCount = stats.group_counts[grouping];
  const columns = ["#Calls", "#P95 input", "#P95 output", "#Cache share", "#Cut rate", "#P95 latency", "#Cost"];
  const caption = `The ${largestGroups.length} with the most calls, of ${formatInteger(groupCount)}.`;
  return [
    createTable([formatLabel(title), ...columns], largestGroups.map(renderRow)),
    groupCount > largestGroups.length && h("small", {}, caption),
  ];
}
