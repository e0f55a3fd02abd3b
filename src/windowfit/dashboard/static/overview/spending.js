// The Overview's cards on money: what the cuts saved, and how much of each quota is used.

import { createMeter } from "../charts.js";
import { createBadge, createCard, createTable, createTile, h, parseInlineCode } from "../dom.js";
import { formatCount, formatInteger, formatLabel, formatMinute, formatMoney, formatPercent } from "../format.js";

const PERIOD_ADJECTIVES = { hour: "Hourly", day: "Daily", month: "Monthly" };
const QUOTA_COLUMNS = ["Quota", "For", "Share used", "#Used", "#Limit", "#Forecast", "Resets", "Status"];
const SAVINGS_LABELS = {
  enforced: { saved: "Saved", lost: "Extra cost", uncut: "Without cuts", fitted: "Billed" },
  shadow: { saved: "Would save", lost: "Would cost extra", uncut: "Forwarded uncut", fitted: "With cuts" },
};

export function renderSavingsCard(stats) {
  const { enforced, shadow } = stats.savings;
  const rows = [
    enforced.map((entry) => renderSavingsTiles(entry, "enforced")),
    shadow.map((entry) => renderSavingsTiles(entry, "shadow")),
  ].flat();
  const shadowNote =
    `${formatCount(stats.shadow_calls, "call")} ran in shadow mode, which forwards a request uncut. ` +
    `The cut rates include the ${formatInteger(stats.shadow_cut_calls)} that would have been cut.`;
  const emptyText = "No call has a cost to compare. That takes the model's prices, and a record newer than 0.1.0.";
  return createCard(
    "Savings",
    "estimated against sending everything, net of prompt caching",
    rows.length ? rows : h("p.muted", {}, emptyText),
    stats.shadow_calls > 0 && h("small", {}, shadowNote),
  );
}

function renderSavingsTiles(entry, mode) {
  const { saved, share, currency } = entry;
  const labels = SAVINGS_LABELS[mode];
  const isShadow = mode === "shadow";
  const shareText = share == null ? null : `${formatPercent(Math.abs(share))} of the cost without cuts`;
  const callsText = formatCount(entry.calls, isShadow ? "shadow call" : "priced call");
  const fittedCost = formatMoney(isShadow ? entry.expected_cost : entry.cost, currency);
  const savedTile = createTile(saved < 0 ? labels.lost : labels.saved, formatMoney(Math.abs(saved), currency), shareText);
  if (saved !== 0) savedTile.classList.add(saved < 0 ? "bad" : "good");
  return h(
    "div.tiles",
    {},
    savedTile,
    createTile(labels.uncut, formatMoney(entry.uncut_cost, currency), callsText),
    createTile(labels.fitted, fittedCost, isShadow ? "expected" : "with summaries and cache misses"),
  );
}

/** `quotas` is an array of {entries, count}, where `entries` are the fullest of `count`. */
export function renderQuotaCard(quotas) {
  if (!quotas.length) return null;
  const rows = quotas.flatMap(({ entries }) => entries.map(renderQuotaRow));
  const omittedCount = quotas.reduce((total, { entries, count }) => total + count - entries.length, 0);
  const caption = `${formatInteger(omittedCount)} more have used a smaller share. \`windowfit quotas\` lists all.`;
  return createCard(
    "Quotas",
    "current period, whatever the filters",
    createTable(QUOTA_COLUMNS, rows),
    h("small", {}, "A forecast is the use at the end of the period, at its rate so far. ", omittedCount > 0 && parseInlineCode(caption)),
  );
}

function renderQuotaRow(entry) {
  const isTokenQuota = entry.unit === "tokens";
  const formatAmount = (amount) =>
    isTokenQuota || amount == null ? formatInteger(amount) : formatMoney(amount, entry.unit);
  const [statusText, tone] = getQuotaStatus(entry);
  const meter = createMeter(entry.share, `var(--${tone})`);
  return [
    `${PERIOD_ADJECTIVES[entry.period]} ${isTokenQuota ? "tokens" : "cost"}`,
    h("span.wrap", {}, describeScope(entry)),
    h("div.gauge", {}, meter, h("small", {}, formatPercent(entry.share))),
    formatAmount(entry.used),
    formatAmount(entry.limit),
    formatAmount(entry.forecast),
    formatMinute(entry.reset_time),
    h("div.chips", {}, createBadge(statusText, tone), entry.is_stepped_down && createBadge("stepped down", "warn")),
  ];
}

function describeScope({ scope, value }) {
  if (scope === "all") return "All calls";
  const name = scope.replace(/^tag:/, "");
  if (value == null) return `Each ${name}`;
  return value ? `${formatLabel(name)} ${value}` : `No ${name}`;
}

/** Returns the text and the tone of the entry's badge. */
function getQuotaStatus({ refusals, share, forecast, exhaustion_time: exhaustionTime }) {
  if (refusals) return [`${formatInteger(refusals)} refused`, "bad"];
  if (share >= 1) return ["exhausted", "bad"];
  if (exhaustionTime) return [`exhausted by ${formatMinute(exhaustionTime)}`, "warn"];
  return [forecast == null ? "no forecast yet" : "within limit", "good"];
}
