// Filters for recorded calls. They are stored in the URL fragment, so a view can be shared and Back works.

import { createEmptyState, createSelect, h } from "./dom.js";
import { buildLink, navigateTo } from "./navigation.js";

const PERIOD_OPTIONS = [
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["90d", "Last 90 days"],
  ["all", "All time"],
];

export function parseFilter(query) {
  return {
    since: query.get("since") ?? "7d",
    model: query.get("model"),
    tag: query.get("tag"),
    tenant: query.get("tenant"),
  };
}

/** Creates a select that sets the parameter `name` in the URL. Its current value is added to `options` if missing. */
export function createParameterSelect(page, parameters, name, label, options) {
  const currentValue = parameters[name] ?? "";
  const isListed = options.some(([value]) => value === currentValue);
  const allOptions = isListed ? options : [...options, [currentValue, currentValue]];
  const onChange = (value) => navigateTo(page, { ...parameters, [name]: value });
  return createSelect(allOptions, currentValue, onChange, { id: name, ariaLabel: label });
}

/** Returns select options for `values`, after an empty option whose text is `emptyText`. */
export const buildOptions = (emptyText, values) => [["", emptyText], ...values.map((value) => [value, value])];

export function createFilterSelects(page, parameters, choices) {
  const tags = Object.entries(choices.tags).flatMap(([name, values]) => values.map((value) => `${name}=${value}`));
  const tenants = choices.tenants.filter(Boolean);
  const createFilter = (name, label, options) => createParameterSelect(page, parameters, name, label, options);
  return [
    createFilter("since", "Period", PERIOD_OPTIONS),
    createFilter("model", "Model", buildOptions("All models", choices.models.filter(Boolean))),
    tags.length > 0 && createFilter("tag", "Tag", buildOptions("All tags", tags)),
    tenants.length > 1 && createFilter("tenant", "Tenant", buildOptions("All tenants", tenants)),
  ];
}

export function renderNoMatches(page) {
  return createEmptyState(
    "No calls match",
    h("p.muted", {}, "Nothing was recorded with these filters."),
    h("a", { href: buildLink(page, { since: "all" }) }, "Show all calls"),
  );
}
