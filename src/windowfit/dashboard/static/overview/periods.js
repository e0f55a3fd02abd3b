// The time axis of the Overview's charts.

const HOUR_MS = 3_600_000;
const DURATIONS_MS = { hour: HOUR_MS, day: 24 * HOUR_MS, week: 7 * 24 * HOUR_MS };
const DAYS_BY_SINCE = { "24h": 1, "7d": 7, "30d": 30, "90d": 90 };
const MAX_DAILY_CHART_DAYS = 90;
const MIN_PERIOD_COUNT = 7;

export function choosePeriod(since, firstCallTime) {
  const recordedDays = (Date.now() - new Date(firstCallTime)) / DURATIONS_MS.day;
  const days = Math.min(DAYS_BY_SINCE[since] ?? Infinity, recordedDays);
  if (days <= 1) return "hour";
  return days <= MAX_DAILY_CHART_DAYS ? "day" : "week";
}

/**
 * Returns a row for each period up to the current one, including those without calls, which the store omits.
 * The axis starts at the filter's start, or at `firstCallTime` if that is later. It has no period that the filter
 * excludes, because that would look like a period without calls.
 */
export function listPeriodRows(stats, period, firstCallTime) {
  const durationMs = DURATIONS_MS[period];
  const rowsByStart = new Map(stats.by[period].map((row) => [Date.parse(row.key), row]));
  const lastRowStart = Math.max(...rowsByStart.keys());
  const getPeriodStart = (time) => lastRowStart + Math.floor((time - lastRowStart) / durationMs) * durationMs;
  const lastStart = Math.max(lastRowStart, getPeriodStart(Date.parse(stats.now)));
  const paddedStart = Math.min(Date.parse(firstCallTime), lastStart - (MIN_PERIOD_COUNT - 1) * durationMs);
  const firstStart = getPeriodStart(stats.since ? Math.max(paddedStart, Date.parse(stats.since)) : paddedStart);
  return Array.from({ length: 1 + (lastStart - firstStart) / durationMs }, (_, index) => {
    const start = firstStart + index * durationMs;
    return { ...rowsByStart.get(start), key: start };
  });
}
