// The totals and charts of a replay. `replay` is {uncut, budgets, currency}, with one series in `budgets`.

import { createChart, getSeriesColor } from "../charts.js";
import { createCard, createNotice, createTable, h } from "../dom.js";
import { formatCompact, formatCount, formatInteger, formatMoney, formatPercent, MISSING_VALUE } from "../format.js";

const MAX_CHART_COLUMNS = 100;
const TOTAL_COLUMNS = [
  "Budget",
  "#Calls cut",
  "#Input tokens",
  "#Cached",
  "#Cost",
  "#Of uncut",
  "#User messages",
  "#Reused lines",
];

const divide = (numerator, denominator) => (numerator != null && denominator ? numerator / denominator : null);
const formatRetention = ({ kept_count, total_count }) => formatPercent(divide(kept_count, total_count));

/** Returns a table of the uncut series and of `comparedSeries`, and the notes on `replay`. */
export function renderTotals(replay, comparedSeries) {
  const { uncut, currency } = replay;
  const [selectedSeries] = replay.budgets;
  const renderRow = ({ max_input: maxInput, totals }) => [
    h(maxInput === selectedSeries.max_input ? "b" : "span", {}, maxInput ? formatInteger(maxInput) : "Uncut"),
    maxInput ? formatInteger(totals.cut_count) : MISSING_VALUE,
    formatInteger(totals.input_tokens),
    formatPercent(divide(totals.cached_tokens, totals.input_tokens)),
    formatMoney(totals.cost, currency),
    formatPercent(divide(totals.cost, uncut.totals.cost)),
    formatRetention(totals.user_messages),
    formatRetention(totals.reused_lines),
  ];
  const sortedSeries = comparedSeries.toSorted((left, right) => right.max_input - left.max_input);
  const costNote =
    uncut.totals.cost == null
      ? "The cost is unknown: type a Model, or start the dashboard with --prices."
      : "Costs assume the logged replies, and a prompt cache that does not expire.";
  const retentionNote =
    "User messages is the share that the cut calls still send whole. Reused lines is the same for lines of the " +
    "history that the model's next tool call repeated.";
  return [
    createTable(TOTAL_COLUMNS, [uncut, ...sortedSeries].map(renderRow)),
    sortedSeries.filter((series) => series.totals.refused_count).map(renderRefusalNotice),
    h("small", {}, `${retentionNote} ${costNote}`),
  ];
}

function renderRefusalNotice({ max_input: maxInput, totals, calls }) {
  const firstStep = calls.findIndex((call) => call.error) + 1;
  const refusedCalls = `${formatInteger(totals.refused_count)} of ${formatCount(calls.length, "call")}`;
  const text = `At ${formatInteger(maxInput)}, ${refusedCalls} did not fit, and count as uncut.`;
  return createNotice(`${text} The first is step ${formatInteger(firstStep)}.`, "warn");
}

/** Returns a sentence on how the call `step` is billed. */
export function describeStep(replay, step) {
  const [{ calls }] = replay.budgets;
  const describeCall = ({ input_tokens: inputTokens, cached_tokens: cachedTokens, cost }) => {
    const usage = `${formatCount(inputTokens, "token")}, ${formatPercent(divide(cachedTokens, inputTokens))} cached`;
    return cost == null ? usage : `${usage}, ${formatMoney(cost, replay.currency)}`;
  };
  const call = calls[step - 1];
  if (!call.is_cut) return `Not cut: ${describeCall(call)}.`;
  return `Fitted: ${describeCall(call)}. Uncut: ${describeCall(replay.uncut.calls[step - 1])}.`;
}

/** Returns the cards of both charts. A click on a column calls `onSelectStep` with its last step. */
export function renderStepCharts(replay, selectedStep, onSelectStep) {
  const [{ calls }] = replay.budgets;
  const stepsPerColumn = Math.ceil(calls.length / MAX_CHART_COLUMNS);
  const ranges = Array.from({ length: Math.ceil(calls.length / stepsPerColumn) }, (_, index) => ({
    start: index * stepsPerColumn,
    end: Math.min((index + 1) * stepsPerColumn, calls.length),
  }));

  function buildSeries(name, color, values, aggregate) {
    return { name, color, values: ranges.map(({ start, end }) => aggregate(values.slice(start, end))) };
  }

  function renderChartCard(title, aggregateName, seriesList, isStacked) {
    const chart = createChart({
      title,
      seriesList,
      isStacked,
      xAxisName: "step",
      labels: ranges.map(({ end }) => formatInteger(end)),
      isInteger: true,
      formatValue: formatInteger,
      formatTick: formatCompact,
      highlightedIndex: Math.floor((selectedStep - 1) / stepsPerColumn),
      onSelect: (index) => onSelectStep(ranges[index].end),
    });
    return createCard(title, stepsPerColumn > 1 ? `${aggregateName} of every ${stepsPerColumn} steps` : "by step", chart);
  }

  const getMax = (values) => Math.max(...values);
  const getMean = (values) => values.reduce((total, value) => total + value) / values.length;
  const uncutSizes = replay.uncut.calls.map((call) => call.input_tokens);
  const fittedSizes = calls.map((call) => call.input_tokens);
  const cachedSizes = calls.map((call) => call.cached_tokens);
  const uncachedSizes = calls.map((call) => call.input_tokens - call.cached_tokens);
  const sizeSeries = [
    buildSeries("Uncut", "var(--faint)", uncutSizes, getMax),
    buildSeries("Fitted", getSeriesColor(0), fittedSizes, getMax),
  ];
  const cacheSeries = [
    buildSeries("Cached", getSeriesColor(1), cachedSizes, getMean),
    buildSeries("Not cached", getSeriesColor(2), uncachedSizes, getMean),
  ];
  return [
    renderChartCard("Input tokens", "maximum", sizeSeries, false),
    renderChartCard("Cache hits", "mean", cacheSeries, true),
  ];
}
