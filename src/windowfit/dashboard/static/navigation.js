// Links between pages, and reloads of the current one.

import { buildQuery } from "./api.js";

const POLL_INTERVAL_MS = 2000;

export const buildLink = (page, parameters) => `#${page}?${buildQuery(parameters)}`;

export function navigateTo(page, parameters) {
  location.hash = buildLink(page, parameters);
}

/** Polls `hasChanged` for as long as `element` is shown, and renders the page again once it returns true. */
export function reloadPageWhen(element, hasChanged) {
  setTimeout(async () => {
    if (!element.isConnected) return;
    const isOutdated = !document.hidden && (await hasChanged().catch(() => false));
    if (isOutdated && element.isConnected) dispatchEvent(new Event("hashchange"));
    else reloadPageWhen(element, hasChanged);
  }, POLL_INTERVAL_MS);
}
