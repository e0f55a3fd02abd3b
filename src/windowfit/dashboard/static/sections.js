// A request's sections and cuts, as the Calls and Playground pages show them.

import { getSeriesColor } from "./charts.js";
import { createBadge, createTable, h } from "./dom.js";
import { formatInteger, formatLabel, formatTokenChange } from "./format.js";

export const WINDOW_USE_DEFINITION = "Window used is the input plus the output reserve, as a share of the window.";

// In the order of a fitted request. A section has the same color on every page.
const SECTION_COLOR_INDEXES = {
  tools: 4,
  instructions: 0,
  examples: 8,
  digest: 7,
  history: 1,
  tool_results: 2,
  lore: 6,
  recall: 9,
  documents: 3,
  question: 5,
};
const SECTION_ORDER = Object.keys(SECTION_COLOR_INDEXES);

export function getSectionColor(name) {
  return name in SECTION_COLOR_INDEXES ? getSeriesColor(SECTION_COLOR_INDEXES[name]) : "var(--faint)";
}

/** Returns a segment for `createStackedBar` and `createLegend`. */
export function buildSegment(name, tokenCount, color = getSectionColor(name)) {
  return { name: formatLabel(name), value: tokenCount, text: formatInteger(tokenCount), color };
}

export const sumSegments = (segments) => segments.reduce((total, segment) => total + segment.value, 0);

/** Returns the segments of the non-empty sections, in request order. */
export function buildSectionSegments(tokensBySection) {
  const getSortIndex = (name) => (SECTION_ORDER.includes(name) ? SECTION_ORDER.indexOf(name) : SECTION_ORDER.length);
  return Object.keys(tokensBySection)
    .filter((name) => tokensBySection[name] > 0)
    .sort((left, right) => getSortIndex(left) - getSortIndex(right))
    .map((name) => buildSegment(name, tokensBySection[name]));
}

export function renderCutTable(cuts) {
  if (!cuts.length) return h("p.muted", {}, "Nothing was cut.");
  const rows = cuts.map((cut) => [
    formatLabel(cut.section),
    h("code", {}, cut.place),
    createBadge(cut.action, cut.action === "dropped" ? "bad" : "warn"),
    formatTokenChange(cut),
    h("p.sentence", {}, cut.reason),
  ]);
  return createTable(["Section", "Location", "Cut", "#Tokens", "Reason"], rows);
}
