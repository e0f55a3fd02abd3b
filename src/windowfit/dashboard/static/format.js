// Formats values for display. An unknown value is never shown as zero.

export const MISSING_VALUE = "–";

const MAX_SMALL_AMOUNT = 0.1;
const DAY_OPTIONS = { month: "short", day: "numeric" };
const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

function formatNumber(value, options) {
  return value == null ? MISSING_VALUE : Number(value).toLocaleString("en-US", options);
}

export const formatInteger = (value) => formatNumber(value, { maximumFractionDigits: 0 });
export const formatCompact = (value) => formatNumber(value, { notation: "compact", maximumSignificantDigits: 3 });
export const formatPercent = (value) => formatNumber(value, { style: "percent", minimumFractionDigits: 1 });
export const formatIntegerPercent = (value) => formatNumber(value, { style: "percent" });
export const formatTokenChange = ({ before, after }) => `${formatInteger(before)} → ${formatInteger(after)}`;

/** Formats `value` with three significant digits, or as an integer if that has more. */
export function formatSignificant(value) {
  return value < 100 ? formatNumber(value, { maximumSignificantDigits: 3 }) : formatInteger(value);
}

export function formatDuration(seconds) {
  if (seconds == null) return MISSING_VALUE;
  if (seconds > 0 && seconds < 1) return `${formatInteger(seconds * 1000)} ms`;
  return `${formatNumber(seconds, { maximumFractionDigits: 1 })} s`;
}

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatInteger(count)} ${count === 1 ? singular : plural}`;
}

/** Converts `tool_results` to `Tool results`. */
export const formatLabel = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");

export function formatMoney(value, currency) {
  if (value == null) return "unknown";
  const amount = Number(value);
  const isSmall = amount !== 0 && Math.abs(amount) < MAX_SMALL_AMOUNT;
  const precision = isSmall ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return formatNumber(amount, currency ? { ...precision, style: "currency", currency } : precision);
}

/** Formats the `cost` object of the statistics. Amounts in different currencies are listed, not added. */
export function formatTotalCost(cost) {
  const amounts = Object.entries(cost.by_currency).map(([currency, total]) => formatMoney(total, currency));
  return amounts.length ? amounts.join(" + ") : formatMoney(cost.total);
}

export function formatTimestamp(time) {
  return new Date(time).toLocaleString("en-US", { ...DAY_OPTIONS, ...TIME_OPTIONS, second: "2-digit" });
}

export const formatMinute = (time) => new Date(time).toLocaleString("en-US", { ...DAY_OPTIONS, ...TIME_OPTIONS });

/** Formats the start of a period. The store aligns periods to UTC, so only hours are shown in local time. */
export function formatPeriodStart(time, period) {
  if (period === "hour") return new Date(time).toLocaleString("en-US", TIME_OPTIONS);
  const options = period === "month" ? { month: "short", year: "numeric" } : DAY_OPTIONS;
  return new Date(time).toLocaleString("en-US", { ...options, timeZone: "UTC" });
}
