// The Calls page: the list of calls, and the details of one call.

import { buildQuery, getJson } from "../api.js";
import { createLegend, createMeter, createStackedBar } from "../charts.js";
import {
  createBadge,
  createCard,
  createEmptyState,
  createHeading,
  createNotice,
  createSwitch,
  createTable,
  createTile,
  h,
} from "../dom.js";
import { buildOptions, createFilterSelects, createParameterSelect, parseFilter, renderNoMatches } from "../filters.js";
import {
  formatCount,
  formatDuration,
  formatInteger,
  formatLabel,
  formatMoney,
  formatPercent,
  formatTimestamp,
  MISSING_VALUE,
} from "../format.js";
import { buildLink, navigateTo } from "../navigation.js";
import { renderNoRecords } from "../no-records.js";
import { buildSectionSegments, buildSegment, renderCutTable, sumSegments, WINDOW_USE_DEFINITION } from "../sections.js";

const SUBTITLE = "Every call, newest first.";
const STOP_REASONS = ["stop", "length", "tool_call", "filter", "other"];
const OUTCOMES = ["answered", "refused", "overflow", "error", "cancelled"];
const CUT_SECTIONS = ["history", "tool_results", "documents", "tools", "lore", "examples", "output", "model"];
const REFUSAL_NOTE_PREFIX = "Refused: ";
const COLUMNS = ["Time", "Model", "Tags", "#Input", "#Output", "Window used", "#Cuts", "Ended", "#Latency", "#Cost"];
// If the input is less than this fraction of the window, a second bar shows its sections at full width.
const MAX_ZOOMED_INPUT_FRACTION = 1 / 3;

export async function renderPage(query) {
  const filter = {
    ...parseFilter(query),
    stop: query.get("stop"),
    outcome: query.get("outcome"),
    cut: query.get("cut"),
    cut_section: query.get("cut_section"),
  };
  const listParameters = { ...filter, cursor: query.get("cursor") };
  if (query.get("id")) {
    const call = await getJson("call", { id: query.get("id") });
    return call ? renderCall(call, listParameters) : renderUnknownCall(listParameters);
  }

  const [choices, callPage] = await Promise.all([getJson("choices"), getJson("calls", listParameters)]);
  if (!choices.last) return h("div.stack", {}, createHeading("Calls", SUBTITLE), renderNoRecords(choices));

  const actions = [
    renderIdSearch(listParameters),
    renderExportLink(filter, "csv", "Export CSV"),
    renderExportLink(filter, "jsonl", "Export JSON Lines"),
  ];
  return h(
    "div.stack",
    {},
    createHeading("Calls", SUBTITLE, actions),
    renderFilters(filter, choices),
    callPage.calls.length ? renderCallList(callPage, listParameters) : renderNoMatches("calls"),
  );
}

function renderIdSearch(listParameters) {
  const input = h("input", { type: "search", id: "find", ariaLabel: "Call id", placeholder: "Go to a call id" });
  input.onkeydown = (event) => {
    if (event.key === "Enter") navigateTo("calls", { ...listParameters, id: input.value.trim() });
  };
  return input;
}

function renderExportLink(filter, format, text) {
  const href = `api/export?${buildQuery({ ...filter, format })}`;
  return h("a.button", { href, download: "", title: "All calls that match the filters" }, text);
}

function renderFilters(filter, choices) {
  const sectionOptions = [["", "Any cut section"], ...CUT_SECTIONS.map((name) => [name, `${formatLabel(name)} cut`])];
  const setCutFilter = (isEnabled) => navigateTo("calls", { ...filter, cut: isEnabled ? true : null });
  return h(
    "div.row",
    {},
    createFilterSelects("calls", filter, choices),
    createParameterSelect("calls", filter, "outcome", "Outcome", buildOptions("Any outcome", OUTCOMES)),
    createParameterSelect("calls", filter, "stop", "Stop reason", buildOptions("Any stop reason", STOP_REASONS)),
    createParameterSelect("calls", filter, "cut_section", "Cut section", sectionOptions),
    h("label.row", {}, createSwitch(Boolean(filter.cut), setCutFilter, { id: "cut" }), "Only with cuts"),
  );
}

function renderCallList({ calls, next: nextCursor }, listParameters) {
  const { cursor, ...filter } = listParameters;
  const pageLinks = [
    cursor && h("a.button", { href: buildLink("calls", filter) }, "Newest"),
    nextCursor && h("a.button", { id: "older", href: buildLink("calls", { ...filter, cursor: nextCursor }) }, "Older"),
  ];
  const firstPageTitle = nextCursor ? "Latest calls" : formatCount(calls.length, "call");
  const rows = calls.map((call) => renderCallRow(call, listParameters));
  const title = cursor ? "Earlier calls" : firstPageTitle;
  return createCard(title, pageLinks, createTable(COLUMNS, rows), h("small", {}, WINDOW_USE_DEFINITION));
}

function renderCallRow(call, listParameters) {
  return [
    h("a.nowrap", { href: buildLink("calls", { ...listParameters, id: call.id }) }, formatTimestamp(call.time)),
    h("span.wrap", {}, call.model),
    renderTags(call.tags),
    formatTokenCount(call.input_tokens, call.estimated_input),
    formatTokenCount(call.output_tokens, call.estimated_output),
    renderWindowUse(call.window_use),
    call.cuts.length || MISSING_VALUE,
    h("div.chips", {}, renderOutcomeBadge(call), call.shadow && createBadge("shadow")),
    formatDuration(call.latency),
    formatCallCost(call),
  ];
}

function renderTags(tags) {
  const chips = Object.entries(tags).map(([name, value]) => h("code", {}, `${name}=${value}`));
  return h("div.chips", {}, chips);
}

function renderWindowUse(fraction) {
  if (fraction == null) return MISSING_VALUE;
  return h("div.gauge", {}, createMeter(fraction), h("small", {}, formatPercent(fraction)));
}

function renderOutcomeBadge({ outcome, stop }) {
  if (outcome !== "answered") return createBadge(outcome, outcome === "cancelled" ? "plain" : "bad");
  return createBadge(stop ?? outcome, ["length", "filter"].includes(stop) ? "warn" : "good");
}

function formatCallCost({ cost, currency, outcome }) {
  const isBillable = ["answered", "cancelled"].includes(outcome);
  return cost == null && !isBillable ? MISSING_VALUE : formatMoney(cost, currency);
}

function formatTokenCount(reportedCount, estimatedCount) {
  const isEstimate = reportedCount == null && estimatedCount != null;
  return isEstimate ? `~${formatInteger(estimatedCount)}` : formatInteger(reportedCount);
}

const renderBackLink = (listParameters) => h("a.button", { href: buildLink("calls", listParameters) }, "All calls");

function renderUnknownCall(listParameters) {
  const heading = createHeading("Call", "", renderIdSearch(listParameters), renderBackLink(listParameters));
  const hint = h("p.muted", {}, "Check the id. Old calls may have been pruned.");
  return h("div.stack", {}, heading, createEmptyState("There is no such call", hint));
}

function renderCall(call, listParameters) {
  const subtitle = [formatTimestamp(call.time), " ", renderOutcomeBadge(call)];
  const isRefused = call.outcome === "refused";
  const wasFitted = Object.keys(call.sections).length > 0;
  const notes = isRefused ? [] : call.notes.map((text) => createNotice(text));
  const warnings = [
    call.silently_cut && "The reported usage shows that the server dropped part of the prompt.",
    !call.fitted && "This request could not be parsed, and was forwarded unchanged.",
    call.shadow && "This call ran in shadow mode. It was forwarded uncut; its window and cuts are those of the fit.",
  ];
  return h(
    "div.stack",
    {},
    createHeading(call.model || "Call", subtitle, renderBackLink(listParameters)),
    warnings.filter(Boolean).map((text) => createNotice(text, "warn")),
    isRefused && renderRefusalCard(call),
    (wasFitted || !isRefused) && [
      renderCallTiles(call),
      renderWindowCard(call),
      createCard("Cuts", null, renderCutTable(call.cuts), notes),
    ],
    renderDetailsCard(call),
  );
}

function renderRefusalCard({ notes }) {
  const refusalNote = notes.find((text) => text.startsWith(REFUSAL_NOTE_PREFIX));
  const reason = refusalNote
    ? createNotice(refusalNote.slice(REFUSAL_NOTE_PREFIX.length), "bad")
    : h("p.muted", {}, "Its reason was not recorded.");
  const otherNotes = notes.filter((text) => text !== refusalNote).map((text) => createNotice(text));
  return createCard("Refusal", null, reason, otherNotes);
}

function renderCallTiles(call) {
  const inputDetail =
    call.input_tokens == null ? "none reported" : `${formatInteger(call.estimated_input)} by our count`;
  const outputDetail = call.output_limit ? `limit ${formatInteger(call.output_limit)}` : "no limit";
  return h(
    "div.tiles",
    {},
    createTile("Input", formatTokenCount(call.input_tokens, call.estimated_input), inputDetail),
    createTile("Cached", formatInteger(call.cached_tokens), "input tokens"),
    createTile("Output", formatTokenCount(call.output_tokens, call.estimated_output), outputDetail),
    createTile("Latency", formatDuration(call.latency), `first token ${formatDuration(call.first_token)}`),
    createTile("Cost", formatCallCost(call), describeSaving(call)),
  );
}

function describeSaving({ shadow, currency, uncut_cost: uncutCost, expected_cost: expectedCost }) {
  if (shadow && expectedCost != null) return `${formatMoney(expectedCost, currency)} with cuts`;
  return uncutCost == null ? "of this call" : `${formatMoney(uncutCost, currency)} without cuts`;
}

function renderDetailsCard(call) {
  const scores = Object.entries(call.scores ?? {}).map(([name, value]) => `${name} ${value}`);
  const details = {
    Id: h("code", {}, call.id),
    API: call.api,
    "Served by": call.served_model,
    Status: call.status,
    Tenant: call.tenant,
    Tags: Object.keys(call.tags).length ? renderTags(call.tags) : null,
    Scores: scores.join(", "),
    Retries: call.retries,
    "Overflows at the provider": call.overflows,
    "Upstream requests": call.rounds,
    Expansions: call.expansions,
  };
  const items = Object.entries(details)
    .filter(([, value]) => value != null && value !== "")
    .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return createCard("Details", null, h("dl", {}, items));
}

function renderWindowCard(call) {
  const inputSegments = buildSectionSegments(call.sections);
  if (!inputSegments.length) return createCard("Window", null, h("p.muted", {}, "Its sections were not counted."));
  const segments = [...inputSegments];
  const limits = [];
  if (call.output_reserve) segments.push(buildSegment("output reserve", call.output_reserve, "var(--hatch)"));
  if (call.window) {
    segments.push(buildSegment("unused", Math.max(0, call.window - sumSegments(segments)), "var(--track)"));
    limits.push(`${formatInteger(call.window)} tokens`);
  }
  if (call.input_budget) limits.push(`input budget ${formatInteger(call.input_budget)}`);
  const inputTokens = sumSegments(inputSegments);
  const totalTokens = sumSegments(segments);
  const bars = [h("small", {}, call.window ? "Window" : "Call"), createStackedBar(segments, totalTokens)];
  if (inputTokens < totalTokens * MAX_ZOOMED_INPUT_FRACTION) {
    bars.push(h("small", {}, "Input"), createStackedBar(inputSegments, inputTokens));
  }
  return createCard("Window", limits.join(" · "), h("div.bars", {}, bars), createLegend(segments));
}
