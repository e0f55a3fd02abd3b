// The result of one fit: its sizes, its outline, and the buttons that copy it.

import { createLegend, createStackedBar } from "../charts.js";
import {
  createButton,
  createCard,
  createErrorNotice,
  createNotice,
  createTile,
  h,
  parseInlineCode,
  setChildren,
} from "../dom.js";
import { copyText } from "../files.js";
import { formatCount, formatInteger, formatMoney, formatPercent, formatTokenChange } from "../format.js";
import { buildSectionSegments, buildSegment, sumSegments } from "../sections.js";
import { renderOutline, VIEW_NAMES } from "./outline.js";

/** `onRaiseBudget` receives the tokens that a refused request needs. */
export function createFitView(onRaiseBudget) {
  let result = null;
  let viewName = VIEW_NAMES[0];
  const copyRequest = () => copyText("request.json", result.request);
  const copySettings = () => copyText("settings.toml", result.settings, "Copied settings for windowfit.toml");
  const copyRequestButton = createButton("Copy request", copyRequest, { className: "primary" });
  const copySettingsButton = createButton("Copy settings", copySettings);
  const viewButtons = VIEW_NAMES.map((name) => createButton(name, () => selectView(name)));
  const summaryElement = h("div.stack");
  const outlineElement = h("div.stack");

  function selectView(name) {
    viewName = name;
    showOutline(0);
  }

  function showOutline(scrollTop) {
    for (const button of viewButtons) button.ariaPressed = String(button.textContent === viewName);
    const placeholder = h("p.placeholder", {}, "Each message, tool and document will be listed here.");
    setChildren(outlineElement, result?.report ? renderOutline(result, viewName) : placeholder);
    outlineElement.querySelector(".outline")?.scrollTo(0, scrollTop);
  }

  function showResult(newResult) {
    result = newResult;
    const { report, refusal } = result ?? {};
    showOutline(outlineElement.querySelector(".outline")?.scrollTop ?? 0);
    setChildren(summaryElement, refusal && renderRefusal(refusal, onRaiseBudget), report && renderSizes(result));
  }

  showResult(null);
  return {
    summaryElement,
    resultCard: createCard("Result", viewButtons, outlineElement),
    copyButtons: [copySettingsButton, copyRequestButton],
    showResult,
    showError(message) {
      showResult(null);
      setChildren(summaryElement, createErrorNotice(message));
    },
    /** Disables the copy buttons while the result is outdated. */
    setPending(isPending) {
      copyRequestButton.disabled = isPending || !result?.report;
      copySettingsButton.disabled = isPending || !result;
    },
  };
}

function renderSizes({ report, currency }) {
  const sections = Object.entries(report.sections);
  const segmentsBefore = sections.map(([name, size]) => buildSegment(name, size.before));
  const segmentsAfter = sections.map(([name, size]) => buildSegment(name, size.after));
  const tokensBefore = sumSegments(segmentsBefore);
  const tokensAfter = sumSegments(segmentsAfter);
  const maxTokens = Math.max(tokensBefore, tokensAfter);
  const legendItems = sections.map(([name, size]) => {
    const segment = buildSegment(name, size.before);
    return size.before === size.after ? segment : { ...segment, text: formatTokenChange(size) };
  });
  const bars = [
    [h("small", {}, "Given"), createStackedBar(segmentsBefore, maxTokens)],
    [h("small", {}, "Sent"), createStackedBar(segmentsAfter, maxTokens)],
  ];
  const sentDetail = report.exact ? "tokens, counted exactly" : `tokens, at most ${formatInteger(report.upper)}`;
  const savedDetail = `of ${formatInteger(tokensBefore)}, in ${formatCount(report.cuts.length, "cut")}`;
  const reserveDetail = report.window ? `window of ${formatInteger(report.window)}` : "tokens";
  const tiles = [
    createTile("Sent", formatInteger(report.input_tokens), sentDetail),
    createTile("Saved", formatPercent(maxTokens ? 1 - tokensAfter / maxTokens : 0), savedDetail),
    createTile("Output reserve", formatInteger(report.output_reserve), reserveDetail),
    createTile("Cost at most", formatMoney(report.cost, currency), "with the longest reply"),
  ];
  const notes = report.notes.map((text) => createNotice(text));
  return [h("div.bars", {}, bars), createLegend(legendItems), h("div.tiles", {}, tiles), notes];
}

function renderRefusal({ message, needed, parts, setting }, onRaiseBudget) {
  const segments = buildSectionSegments(parts);
  const raiseButton = createButton(`Raise the budget to ${formatInteger(needed)}`, () => onRaiseBudget(needed));
  return [
    h("div.notice.bad", { role: "alert" }, h("strong", {}, "It does not fit."), h("p", {}, parseInlineCode(message))),
    createStackedBar(segments, sumSegments(segments)),
    createLegend(segments),
    onRaiseBudget && setting === "max_input" && h("div", {}, raiseButton),
  ];
}
