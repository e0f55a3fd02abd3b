// Charts made of HTML and SVG elements. They resize with their card, and each has a text alternative.

import { createTable, h } from "./dom.js";
import { formatLabel, formatPercent, MISSING_VALUE } from "./format.js";

const PALETTE_SIZE = 10;
const AXIS_INTERVAL_COUNT = 4;
const INTEGER_STEP_FACTORS = [1, 2, 3, 4, 5, 6, 8, 10];
const STEP_FACTORS = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10];
const MAX_AXIS_LABEL_CHARACTERS = 40; // The approximate width of the narrowest chart.

const formatCssPercent = (value, total) => `${total ? (100 * Math.min(value, total)) / total : 0}%`;
const sumValues = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

export const getSeriesColor = (index) => `var(--series-${index % PALETTE_SIZE})`;
export const createSwatch = (color) => h("i.swatch", { style: { background: color } });

/** `items` is an array of {name, color, text}, where `text` is optional. */
export function createLegend(items) {
  const createItem = ({ name, color, text }) => h("li", {}, createSwatch(color), name, text && h("b", {}, text));
  return h("ul.legend", {}, items.map(createItem));
}

export function createMeter(fraction, color = getSeriesColor(0)) {
  const bar = h("i", { style: { width: formatCssPercent(fraction, 1), background: color } });
  return h("div.meter", { role: "img", ariaLabel: formatPercent(fraction) }, bar);
}

/** `rows` is an array of {name, value, text, color}, with an optional `href`. A full bar stands for `maxValue`. */
export function createBarList(rows, maxValue = Math.max(...rows.map((row) => row.value))) {
  const createCells = ({ name, value, text, color, href }) => [
    href ? h("a", { href }, name) : h("span", {}, name),
    createMeter(maxValue ? value / maxValue : 0, color),
    h("b", {}, text),
  ];
  return h("div.bar-list", {}, rows.map(createCells));
}

/** `segments` is an array of {name, value, text, color}. The full width stands for `total`. */
export function createStackedBar(segments, total) {
  const createElement = ({ name, value, text, color }) =>
    h("i", { title: `${name}: ${text}`, style: { width: formatCssPercent(value, total), background: color } });
  const ariaLabel = segments.map(({ name, text }) => `${name} ${text}`).join(", ");
  return h("div.bar", { role: "img", ariaLabel }, segments.filter(({ value }) => value > 0).map(createElement));
}

function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Returns an axis maximum of at least `maxValue` for which every tick is a round number. */
function roundAxisMax(maxValue, isInteger) {
  const minStep = (maxValue || 1) / AXIS_INTERVAL_COUNT;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const factors = isInteger && magnitude < 10 ? INTEGER_STEP_FACTORS : STEP_FACTORS;
  const step = magnitude * factors.find((factor) => factor * magnitude >= minStep);
  return AXIS_INTERVAL_COUNT * (isInteger ? Math.ceil(step) : step);
}

function findMaxValue(seriesList, labels, isStacked) {
  const values = isStacked
    ? labels.map((_, index) => sumValues(seriesList.map((series) => series.values[index])))
    : seriesList.flatMap((series) => [...series.values, ...(series.high ?? [])]);
  return Math.max(0, ...values.filter(Boolean));
}

function createLines(seriesList, columnCount, axisMax) {
  const getPoints = (values = []) =>
    values.flatMap((value, index) => (value == null ? [] : `${index + 0.5},${100 - (100 * value) / axisMax}`));
  const shapes = seriesList.flatMap(({ values, low, high, color }) => {
    const line = createSvgElement("polyline", { points: getPoints(values).join(" ") });
    const band = createSvgElement("polygon", { points: [...getPoints(high), ...getPoints(low).reverse()].join(" ") });
    line.style.stroke = color;
    band.style.fill = color;
    return [band, line];
  });
  return createSvgElement("svg", { viewBox: `0 0 ${columnCount} 100`, preserveAspectRatio: "none" }, ...shapes);
}

function createTicks(axisMax, formatTick) {
  return Array.from({ length: AXIS_INTERVAL_COUNT + 1 }, (_, index) => {
    const label = h("small", {}, formatTick((axisMax * index) / AXIS_INTERVAL_COUNT));
    return h("div.tick", { style: { bottom: formatCssPercent(index, AXIS_INTERVAL_COUNT) } }, label);
  });
}

/**
 * Creates a line chart, or a stacked column chart if `isStacked` is true.
 * Each entry of `seriesList` is {name, color, values}, with optional `low` and `high` bounds for each value.
 * `highlightedIndex` is an index into `labels`. `onSelect` receives the index of a column that is clicked.
 */
export function createChart({
  title,
  xAxisName,
  labels,
  seriesList,
  formatValue,
  formatTick = formatValue,
  isStacked,
  isInteger,
  axisMax,
  highlightedIndex,
  onSelect,
}) {
  axisMax ??= roundAxisMax(findMaxValue(seriesList, labels, isStacked), isInteger);
  const labelInterval = Math.ceil(labels.join("  ").length / MAX_AXIS_LABEL_CHARACTERS);
  const formatPoint = ({ values }, index) => (values[index] == null ? MISSING_VALUE : formatValue(values[index]));

  function createMarker({ values, color }, index) {
    if (values[index] == null) return null;
    const offset = formatCssPercent(values[index], axisMax);
    if (isStacked) return h("i.block", { style: { height: offset, background: color } });
    return h("i.dot", { style: { bottom: offset, background: color } });
  }

  function createColumn(label, index) {
    const markers = seriesList.map((series) => createMarker(series, index));
    const hasLabel = (labels.length - 1 - index) % labelInterval === 0;
    const legend = createLegend(seriesList.map((series) => ({ ...series, text: formatPoint(series, index) })));
    const tooltip = h("div.tooltip", {}, h("strong", {}, label), legend);
    const column = h("div.column", {}, markers, hasLabel && h("small", {}, label), tooltip);
    column.classList.toggle("highlighted", index === highlightedIndex);
    column.classList.toggle("right-half", index >= labels.length / 2);
    if (onSelect) column.onclick = () => onSelect(index);
    return column;
  }

  const plot = h(
    "div.plot",
    { role: "img", ariaLabel: `Chart of ${title}` },
    createTicks(axisMax, formatTick),
    !isStacked && createLines(seriesList, labels.length, axisMax),
    labels.map(createColumn),
  );
  plot.classList.toggle("selectable", Boolean(onSelect));
  const rows = labels.map((label, index) => [label, ...seriesList.map((series) => formatPoint(series, index))]);
  const table = createTable([formatLabel(xAxisName), ...seriesList.map((series) => `#${series.name}`)], rows);
  return h("figure", {}, createLegend(seriesList), plot, h("details", {}, h("summary", {}, "Show as a table"), table));
}
