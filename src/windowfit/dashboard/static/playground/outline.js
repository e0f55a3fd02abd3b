// The views of the Playground's result: the original parts with their status, the fitted request, the cuts, and JSON.

import { createBadge, createButton, h } from "../dom.js";
import { formatCount, formatInteger, formatTokenChange } from "../format.js";
import { renderCutTable } from "../sections.js";

const TONES_BY_STATUS = { kept: "good", dropped: "bad", sent: "info" };
const MAX_EXPANDED_GROUP_ROWS = 6;
const ROWS_PER_PAGE = 300;
const MAX_JSON_LENGTH = 200_000;
const MAX_PREVIEW_LENGTH = 200;

const VIEW_RENDERERS = {
  "What happens": ({ given, report }) =>
    renderPaginated(groupRows(given).flatMap((rows) => createGroupRenderers(rows, report.cuts))),
  "What is sent": ({ sent }) => renderPaginated(sent.map((row) => () => renderRow({ ...row, status: "sent" }, []))),
  Cuts: ({ report }) => renderCutTable(report.cuts),
  JSON: ({ request }) => renderJson(request),
};
export const VIEW_NAMES = Object.keys(VIEW_RENDERERS);

export function renderOutline(result, viewName) {
  return h("div.outline", { tabIndex: 0, role: "group", ariaLabel: viewName }, VIEW_RENDERERS[viewName](result));
}

function renderJson(text) {
  const isTruncated = text.length > MAX_JSON_LENGTH;
  return h("pre", {}, text.slice(0, MAX_JSON_LENGTH), isTruncated && "\n… Copy the request to get the rest.");
}

/** Calls only the first page of `renderers`, so that the slider stays responsive with thousands of messages. */
function renderPaginated(renderers) {
  const elements = renderers.slice(0, ROWS_PER_PAGE).map((render) => render());
  const remainingRenderers = renderers.slice(ROWS_PER_PAGE);
  if (remainingRenderers.length) {
    const showNextPage = () => button.replaceWith(...renderPaginated(remainingRenderers));
    const button = createButton(`Show ${formatInteger(remainingRenderers.length)} more`, showNextPage);
    elements.push(button);
  }
  return elements;
}

const getCategory = ({ kind }) => (["tool", "document", "system"].includes(kind) ? kind : "message");

/** Groups consecutive rows that have the same category and cuts. The last message is always a group of its own. */
function groupRows(rows) {
  const lastMessage = rows.findLast((row) => getCategory(row) === "message");
  const groups = [];
  let previousKey = null;
  for (const row of rows) {
    const key = `${getCategory(row)} ${row.cuts} ${row === lastMessage}`;
    if (key === previousKey) groups.at(-1).push(row);
    else groups.push([row]);
    previousKey = key;
  }
  return groups;
}

/** Collapses a group into one expandable line, so that the changes stay visible. A small uncut group is expanded. */
function createGroupRenderers(rows, allCuts) {
  const [firstRow] = rows;
  const cuts = firstRow.cuts.map((cutIndex) => allCuts[cutIndex]);
  const category = getCategory(firstRow);
  const isExpanded = !cuts.length && category !== "tool" && rows.length <= MAX_EXPANDED_GROUP_ROWS;
  if (isExpanded || rows.length === 1) return rows.map((row) => () => renderRow(row, cuts));
  return [() => renderCollapsedGroup(rows, { ...firstRow, kind: formatCount(rows.length, category) }, cuts)];
}

function renderCollapsedGroup(rows, summaryRow, cuts) {
  const details = h("details.entry", {}, renderSummary(summaryRow, cuts));
  const appendRows = () => details.append(...renderPaginated(rows.map((row) => () => renderRow(row, []))));
  details.addEventListener("toggle", appendRows, { once: true });
  return details;
}

function renderRow(row, cuts) {
  const details = h("details.entry", {}, renderSummary(row, cuts));
  details.addEventListener("toggle", () => details.append(h("p.text", {}, row.text)), { once: true });
  return details;
}

function renderSummary({ status, kind, text }, cuts) {
  const cells = [
    createBadge(status, TONES_BY_STATUS[status] ?? "warn"),
    h("small", {}, kind),
    h("span.clamp", {}, text.slice(0, MAX_PREVIEW_LENGTH)),
    h("small.number", {}, cuts.map(formatTokenChange).join(", ")),
    cuts.map((cut) => h("small.reason", {}, cut.reason)),
  ];
  return h("summary", {}, h(`div.outline-row.${status}`, {}, cells));
}
