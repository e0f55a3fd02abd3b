// The Playground page: fits one request, or each call of an agent's log, to an adjustable budget.

import { createHeading, h } from "../dom.js";
import * as logView from "../playground/log-view.js";
import * as requestView from "../playground/request-view.js";

const TABS = [
  { view: requestView, id: "request-tab", label: "Request", href: "#playground" },
  { view: logView, id: "log-tab", label: "Agent log", href: "#playground?view=log" },
];

export async function renderPage(query) {
  const selectedView = query.get("view") === "log" ? logView : requestView;
  const { element, actions } = await selectedView.renderView();
  const tabs = TABS.map(({ view, id, label, href }) =>
    h("a", { id, href, ariaCurrent: view === selectedView ? "true" : null }, label),
  );
  return h(
    "div.stack",
    {},
    createHeading("Playground", selectedView.subtitle, actions),
    h("div.tabs", { role: "group", ariaLabel: "Input" }, tabs),
    element,
  );
}
