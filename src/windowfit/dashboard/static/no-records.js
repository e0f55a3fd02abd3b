// The page that explains how to record calls. It is replaced when the first record arrives.

import { getJson } from "./api.js";
import { createEmptyState, createSnippet, h } from "./dom.js";
import { reloadPageWhen } from "./navigation.js";

const PROXY_MOUNT_PATH = "/_windowfit/";
const DEFAULT_PROXY_ORIGIN = "http://127.0.0.1:8787";

/** `snippets` is undefined if the server has no store. */
export function renderNoRecords({ snippets }) {
  const playgroundLink = h("a", { href: "#playground" }, "Playground");
  const lorebooksLink = h("a", { href: "#lorebooks" }, "Lorebooks");
  const footer = h("p.muted", {}, "The ", playgroundLink, " and ", lorebooksLink, " need no records.");
  if (!snippets) {
    const hint = h("p.muted", {}, "Start it with a store to record the size, cuts and cost of each call.");
    return createEmptyState("This server has no store", hint, footer);
  }
  const element = createEmptyState(
    "No calls are recorded yet",
    h(
      "p.muted",
      {},
      "Calls appear here once they are recorded in ",
      h("code", {}, snippets.location),
      ". It keeps sizes, cuts and costs, and no prompt text.",
    ),
    h("div.split", {}, createSnippet("Wrap a Python client", snippets.wrap), renderProxySnippets(snippets)),
    footer,
  );
  reloadPageWhen(element, async () => (await getJson("choices")).last);
  return element;
}

function renderProxySnippets({ serve }) {
  const formatBaseUrls = (origin) => `export OPENAI_BASE_URL=${origin}/v1\nexport ANTHROPIC_BASE_URL=${origin}`;
  if (location.pathname.endsWith(PROXY_MOUNT_PATH)) {
    const origin = location.origin + location.pathname.slice(0, -PROXY_MOUNT_PATH.length);
    return createSnippet("Or give this proxy's base URL to a client of its upstream", formatBaseUrls(origin));
  }
  return h(
    "div.stack",
    {},
    createSnippet("Or run the proxy, for any language", serve),
    createSnippet("And give your client its base URL", `export OPENAI_BASE_URL=${DEFAULT_PROXY_ORIGIN}/v1`),
  );
}
