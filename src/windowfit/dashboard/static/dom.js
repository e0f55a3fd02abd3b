// Element builders. A string always becomes a text node, never markup.

const TOAST_DURATION_MS = 2500;

/** Creates an element in hyperscript style: `h("a.button", {href}, "Open")`. `children` are as for `setChildren`. */
export function h(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  const { style, ...otherProperties } = properties;
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  return Object.assign(setChildren(element, children), otherProperties);
}

/** Replaces the children of `element` and returns it. Arrays are flattened; null, undefined and false are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function createHeading(title, subtitle, ...actions) {
  const titles = h("div", {}, h("h1", {}, title), h("p.muted", {}, subtitle));
  return h("header.heading", {}, titles, h("div.row", {}, actions));
}

export function createCard(title, headerContent, ...children) {
  const header = h("header", {}, h("h2", {}, title), h("div.row.muted", {}, headerContent));
  return h("section.card", { ariaLabel: title }, header, children);
}

export function createTile(label, value, detail) {
  const children = [h("span", {}, label), h("strong", {}, value), h("small", {}, detail)];
  return h("div.tile", { role: "group", ariaLabel: label }, children);
}

export const createEmptyState = (title, ...children) => h("section.card.empty", {}, h("h2", {}, title), children);

export const createSnippet = (title, code) => h("div.stack", {}, h("h3", {}, title), h("pre", {}, code));

/** Returns the nodes for a message from the library, in which backticks enclose code. */
export function parseInlineCode(text) {
  return text.split(/`([^`]+)`/).map((segment, index) => (index % 2 ? h("code", {}, segment) : segment));
}

export const createNotice = (text, tone = "plain") => h(`p.notice.${tone}`, {}, parseInlineCode(text));
export const createErrorNotice = (message) => Object.assign(createNotice(message, "bad"), { role: "alert" });
export const createBadge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);

export function createButton(text, onclick, properties) {
  return h("button", { type: "button", onclick, ...properties }, text);
}

export function createField(label, control, hint) {
  return h("div.field", {}, h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));
}

export function createSwitch(checked, onChange, properties) {
  const onchange = (event) => onChange(event.target.checked);
  return h("input", { type: "checkbox", role: "switch", checked, onchange, ...properties });
}

/**
 * `onChange` receives the number after each edit, or null if there is none. The number may be invalid, so call
 * `requireValidInputs` before using it.
 */
export function createNumberInput(value, onChange, properties) {
  const input = h("input", { type: "number", min: 0, ...properties, value: value ?? "" });
  input.oninput = () => onChange(input.value === "" ? null : input.valueAsNumber);
  return input;
}

/** Throws an error that names the first invalid input in `containers`. */
export function requireValidInputs(...containers) {
  const input = containers.map((container) => container.querySelector("input:invalid")).find(Boolean);
  if (input) throw new Error(`${input.ariaLabel ?? input.closest("label").textContent}: ${input.validationMessage}`);
}

/** `options` is an array of [value, text] pairs. */
export function createSelect(options, selectedValue, onChange, properties) {
  const elements = options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text));
  return h("select", { onchange: (event) => onChange(event.target.value), ...properties }, elements);
}

/** A title in `columns` that starts with `#` marks a numeric column. If space is short, each row becomes a grid. */
export function createTable(columns, rows) {
  const titles = columns.map((column) => column.replace(/^#/, ""));
  const getSelector = (tagName, index) => (columns[index].startsWith("#") ? `${tagName}.number` : tagName);
  const createHeaderCell = (title, index) => h(getSelector("th", index), { scope: "col" }, title);

  function createCell(value, index) {
    const cell = h(getSelector("td", index), {}, value);
    cell.dataset.label = titles[index];
    return cell;
  }

  const head = h("thead", {}, h("tr", {}, titles.map(createHeaderCell)));
  const bodyRows = rows.map((row) => h("tr", {}, row.map(createCell)));
  const container = h("div.table-container", {}, h("table", {}, head, h("tbody", {}, bodyRows)));
  tableObserver.observe(container);
  return container;
}

const tableObserver = new ResizeObserver((entries) => {
  // The layout changes in the next frame, because an observer must not resize its own targets.
  requestAnimationFrame(() => entries.forEach(({ target }) => updateTableLayout(target)));
});

function updateTableLayout(container) {
  container.classList.remove("stacked");
  container.classList.toggle("stacked", container.scrollWidth > container.clientWidth);
}

let toastTimer;

export function showToast(text) {
  const toast = setChildren(document.querySelector("#toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren(toast), TOAST_DURATION_MS);
}
