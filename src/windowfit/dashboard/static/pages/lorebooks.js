// The Lorebooks page: edits the limits of books, and shows which entries a message activates.

import { coalesceCalls, fetchText, postJson } from "../api.js";
import { createMeter } from "../charts.js";
import {
  createBadge,
  createButton,
  createCard,
  createEmptyState,
  createErrorNotice,
  createField,
  createHeading,
  createNotice,
  createNumberInput,
  createSwitch,
  createTable,
  h,
  requireValidInputs,
  setChildren,
} from "../dom.js";
import { acceptDrops, createFilePicker, downloadText, readFile } from "../files.js";
import { formatCount, formatInteger } from "../format.js";

const MAX_ROWS = 50;
const MAX_DISPLAYED_KEYS = 8;
const MAX_ENTRIES_WITHOUT_SEARCH = 10;
const SAMPLE_MESSAGE = "We take the night train to the observatory. Do I need a permit?";

// The state and the elements belong to the module, so that they survive a visit to another page.
const books = [];
const chat = { message: "", chat_budget: 8192 };
const booksElement = h("div.stack");
const errorsElement = h("div.stack");
const contextElement = h("div.stack");
const messageInput = h("textarea", { rows: 3, placeholder: "Type what the user says" });

const refreshContext = coalesceCalls(async () => {
  try {
    requireValidInputs(pageElement);
    const activation = await postJson("lore/activate", { ...chat, books: books.map(serializeBook) });
    setChildren(contextElement, renderActiveContext(activation));
  } catch (error) {
    setChildren(contextElement, createErrorNotice(error.message));
  }
});

messageInput.oninput = () => updateValue(chat, "message", messageInput.value);
const pageElement = acceptDrops(renderLayout(), openFiles);
showBooks();
addEventListener("beforeunload", (event) => {
  if (books.some(hasUnsavedEdits)) event.preventDefault();
});

export const renderPage = () => pageElement;

function updateValue(target, name, value) {
  target[name] = value;
  refreshContext();
}

function serializeBook({ base64Content, fileName, limits, flippedIds }) {
  return { file: base64Content, file_name: fileName, limits, flipped: [...flippedIds] };
}

const serializeEdits = ({ limits, flippedIds }) => JSON.stringify([limits, [...flippedIds].sort()]);

function hasUnsavedEdits(book) {
  return serializeEdits(book) !== book.savedEdits;
}

async function openFiles(files) {
  setChildren(errorsElement);
  for (const file of files) {
    try {
      const [, base64Content = ""] = (await readFile(file, "readAsDataURL")).split(",");
      const description = await postJson("lore/open", { book: { file: base64Content, file_name: file.name } });
      const openBook = books.find((book) => book.base64Content === base64Content);
      if (openBook) {
        errorsElement.append(createNotice(`${file.name} is already open, as ${openBook.name}.`, "warn"));
        continue;
      }
      const book = { ...description, fileName: file.name, base64Content, flippedIds: new Set() };
      book.savedEdits = serializeEdits(book);
      book.card = renderBookCard(book);
      books.push(book);
    } catch (error) {
      errorsElement.append(createErrorNotice(`${file.name}: ${error.message.replace(/^The lorebook: /, "")}`));
    }
  }
  showBooks();
}

async function openSample() {
  chat.message ||= SAMPLE_MESSAGE;
  messageInput.value = chat.message;
  await openFiles([new File([await fetchText("static/samples/lorebook.json")], "lorebook.json")]);
}

async function downloadBook(book) {
  try {
    const edits = serializeEdits(book);
    const { text } = await postJson("lore/export", serializeBook(book));
    downloadText(`${book.name}.marinara.json`, text);
    book.savedEdits = edits;
  } catch (error) {
    setChildren(errorsElement, createErrorNotice(error.message));
  }
}

function closeBook(book) {
  books.splice(books.indexOf(book), 1);
  showBooks();
}

function showBooks() {
  setChildren(booksElement, books.length ? books.map((book) => book.card) : renderNoBooks());
  refreshContext();
}

function renderNoBooks() {
  return createEmptyState(
    "Drop a lorebook here",
    h("p.muted", {}, "Marinara, SillyTavern, NovelAI, Agnai and Risu files, and character cards (JSON, PNG, CHARX)."),
    createButton("Try a sample book", openSample, { className: "primary" }),
  );
}

function renderBookCard(book) {
  const downloadButton = createButton("Download", () => downloadBook(book));
  const createSetter = (name) => (value) => {
    downloadButton.disabled = Boolean(book.card.querySelector("input:invalid"));
    updateValue(book.limits, name, value);
  };
  const createLimitInput = (name, range) =>
    createNumberInput(book.limits[name], createSetter(name), { required: true, ...range });
  const recursionSwitch = createSwitch(book.limits.recursive_scanning, createSetter("recursive_scanning"));
  const fields = [
    createField("Token Budget", createLimitInput("token_budget"), "0 is no limit"),
    createField("Entry Limit", createLimitInput("entry_limit", { min: 1, max: 1000 }), "1 to 1,000"),
    createField("Recursive", recursionSwitch, "Entries activate others"),
    createField("Max Depth", createLimitInput("max_recursion_depth", { min: 1, max: 10 }), "1 to 10"),
  ];
  const actions = [
    formatCount(book.entries.length, "entry", "entries"),
    book.entries.length > 0 && downloadButton,
    createButton("Close", () => closeBook(book)),
  ];
  const warning = book.warning && createNotice(book.warning, "warn");
  const editor = book.entries.length > 0 && [h("div.fields", {}, fields), renderEntryList(book)];
  return createCard(book.name, actions, warning, editor);
}

function renderEntryList(book) {
  const listElement = h("div.stack");

  function showMatches(searchText) {
    const isMatch = ({ name, id, keys }) => [name, id, ...keys].some((text) => text.toLowerCase().includes(searchText));
    const matches = book.entries.filter(isMatch);
    const rows = matches.slice(0, MAX_ROWS).map((entry) => renderEntryRow(book, entry));
    const caption = `The first ${MAX_ROWS} of ${formatInteger(matches.length)}. Search to find the others.`;
    const table = createTable(["Entry", "Keys", "#Tokens", "#Recursion"], rows);
    setChildren(listElement, table, matches.length > MAX_ROWS && h("small", {}, caption));
  }

  showMatches("");
  const searchInput = h("input", {
    type: "search",
    ariaLabel: "Find an entry",
    placeholder: "Find an entry by name or key",
  });
  searchInput.oninput = () => showMatches(searchInput.value.trim().toLowerCase());
  return [book.entries.length > MAX_ENTRIES_WITHOUT_SEARCH && searchInput, listElement];
}

function renderEntryRow(book, entry) {
  const name = entry.name || entry.id;
  const hasRecursion = entry.recursion !== book.flippedIds.has(entry.id);
  const setRecursion = (isEnabled) => {
    if (isEnabled === entry.recursion) book.flippedIds.delete(entry.id);
    else book.flippedIds.add(entry.id);
    refreshContext();
  };
  const badges = [!entry.enabled && createBadge("off"), entry.constant && createBadge("constant", "info")];
  return [
    [h("strong.wrap", {}, name), h("small.clamp", {}, entry.excerpt)],
    h("div.chips", {}, badges, renderKeys(entry)),
    formatInteger(entry.tokens),
    createSwitch(hasRecursion, setRecursion, { ariaLabel: `Recursion for ${name}` }),
  ];
}

function renderKeys(entry) {
  return entry.keys.slice(0, MAX_DISPLAYED_KEYS).map((key) => h("code", {}, key));
}

function renderActiveContext(activation) {
  const { included, skipped, tokens, notice, notes } = activation;
  const otherSkips = skipped.filter((skip) => !getExceededBudgets(skip).length);
  const otherSkipLines = otherSkips.slice(0, MAX_ROWS).map(renderSkippedEntry);
  const entryCount = formatCount(included.length, "entry", "entries");
  const budgetSuffix = chat.chat_budget ? ` of ${formatInteger(chat.chat_budget)}` : "";
  return [
    h("p", { role: "status" }, `${entryCount} in ${formatInteger(tokens)}${budgetSuffix} tokens`),
    chat.chat_budget > 0 && createMeter(tokens / chat.chat_budget),
    notice && renderBudgetNotice(activation),
    included.length > 0 && h("div", {}, included.map(renderIncludedEntry)),
    otherSkips.length > 0 && h("div", {}, h("h3", {}, "Left out by another rule"), otherSkipLines),
    notes.map((text) => createNotice(text)),
  ];
}

/** Returns {label, usedTokens, maxTokens} for each budget that the skipped entry would have exceeded. */
function getExceededBudgets(skip) {
  const budgets = [];
  if (["lorebook", "both"].includes(skip.reason)) {
    const label = `Token Budget of ${skip.book_name || "its book"}`;
    budgets.push({ label, usedTokens: skip.book_used, maxTokens: skip.book_budget });
  }
  if (["chat", "both"].includes(skip.reason)) {
    budgets.push({ label: "chat's Lorebook Token Budget", usedTokens: skip.chat_used, maxTokens: skip.chat_budget });
  }
  return budgets;
}

function renderBudgetNotice({ notice, skipped }) {
  const skips = skipped.filter((skip) => getExceededBudgets(skip).length);
  const budgets = skips.flatMap(getExceededBudgets);
  const budgetLabels = new Set(budgets.map(({ label, maxTokens }) => `the ${label} (${formatInteger(maxTokens)})`));
  return h(
    "div.notice.warn",
    {},
    h("strong", {}, notice),
    h("p", {}, `To include more, raise ${[...budgetLabels].join(" and ")}.`),
    skips.slice(0, MAX_ROWS).map(renderSkippedEntry),
    skips.length > MAX_ROWS && h("small", {}, `And ${formatInteger(skips.length - MAX_ROWS)} more.`),
  );
}

function renderEntrySummary(entry) {
  const sourceBadge = entry.source !== "keys" && createBadge(entry.source, "info");
  const title = h("div.chips", {}, h("strong", {}, entry.name || entry.id), sourceBadge, renderKeys(entry));
  const detail = h("small", {}, `${entry.book_name || entry.book} · ${formatCount(entry.tokens, "token")}`);
  return h("div.space-between", {}, title, detail);
}

function renderIncludedEntry(entry) {
  return h("details.entry", {}, h("summary", {}, renderEntrySummary(entry)), h("p.text", {}, entry.text));
}

function renderSkippedEntry(skip) {
  const usage = getExceededBudgets(skip)
    .map(({ usedTokens, maxTokens }) => `${formatInteger(usedTokens)} of ${formatInteger(maxTokens)}`)
    .join(" and ");
  const reason = h("small", {}, `Reason: ${skip.cause}`, usage && ` · ${usage} used`);
  return h("div.entry", {}, renderEntrySummary(skip), reason);
}

function renderLayout() {
  const setChatBudget = (value) => updateValue(chat, "chat_budget", value);
  const budgetInput = createNumberInput(chat.chat_budget, setChatBudget, { required: true });
  const chatCard = createCard(
    "Chat",
    null,
    createField("Message", messageInput),
    createField("Lorebook Token Budget", budgetInput, "Over all books. 0 is no limit"),
  );
  const previewColumn = h("div.stack", {}, chatCard, createCard("Active Context", null, contextElement));
  const subtitle = "Tune a book's budgets and see which entries a message activates.";
  return h(
    "div.stack",
    {},
    createHeading("Lorebooks", subtitle, createFilePicker("Open books", openFiles, { multiple: true })),
    errorsElement,
    h("div.split.wide-left", {}, booksElement, previewColumn),
  );
}
