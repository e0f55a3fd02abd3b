// The router: the fragment `#name?query` shows the result of `renderPage` in pages/name.js.

import { createErrorNotice, h } from "./dom.js";

const THEME_STORAGE_KEY = "windowfit-theme";

const mainElement = document.querySelector("main");
const navigationLinks = [...document.querySelectorAll("nav a")];

async function showCurrentPage() {
  const requestedHash = location.hash;
  const [pageHash, query] = requestedHash.split("?");
  const currentLink = navigationLinks.find((link) => link.hash === pageHash) ?? navigationLinks[0];
  for (const link of navigationLinks) link.ariaCurrent = link === currentLink ? "page" : null;
  document.title = `${currentLink.textContent} · windowfit`;
  mainElement.ariaBusy = "true";
  let page;
  try {
    const { renderPage } = await import(`./pages/${currentLink.hash.slice(1)}.js`);
    page = await renderPage(new URLSearchParams(query));
  } catch (error) {
    page = h("div", {}, h("h1", {}, currentLink.textContent), createErrorNotice(error.message));
  }
  if (location.hash === requestedHash) replacePage(page);
}

/** Shows `page`. It takes over the keyboard focus and any text that was typed while it was loading. */
function replacePage(page) {
  const hadFocus = mainElement.contains(document.activeElement);
  const focusedId = document.activeElement?.id;
  const oldInputs = [...mainElement.querySelectorAll("input[id]:not([type=checkbox])")];
  mainElement.replaceChildren(page);
  mainElement.ariaBusy = null;
  oldInputs.forEach(restoreInput);
  if (hadFocus) (document.getElementById(focusedId) ?? mainElement).focus({ preventScroll: Boolean(focusedId) });
}

/** Copies the text and the selection of `oldInput` to the input that now has its id, if any. */
function restoreInput(oldInput) {
  const input = document.getElementById(oldInput.id);
  if (!input) return;
  if (input.value !== oldInput.value) {
    input.value = oldInput.value;
    input.dispatchEvent(new Event("input"));
  }
  if (oldInput.selectionStart != null) input.setSelectionRange(oldInput.selectionStart, oldInput.selectionEnd);
}

function initializeTheme() {
  const select = document.querySelector("#theme");
  const storedTheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "system";
  select.value = storedTheme;
  document.documentElement.dataset.theme = storedTheme;
  select.onchange = () => {
    document.documentElement.dataset.theme = select.value;
    localStorage.setItem(THEME_STORAGE_KEY, select.value);
  };
}

initializeTheme();
document.querySelector("#skip").onclick = () => mainElement.focus();
addEventListener("hashchange", showCurrentPage);
for (const link of navigationLinks) {
  link.onclick = () => {
    if (link.hash === location.hash) showCurrentPage();
  };
}
// By default, a file dropped outside a drop target replaces the page and discards all input.
for (const eventType of ["dragover", "drop"]) {
  addEventListener(eventType, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
showCurrentPage();
