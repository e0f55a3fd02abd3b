// The Playground's Request view: fits one request to an adjustable budget.

import { coalesceCalls, fetchText, postJson } from "../api.js";
import { createButton, createCard, h, requireValidInputs, showToast } from "../dom.js";
import { acceptDrops, createFilePicker, readFile } from "../files.js";
import { createBudgetSlider } from "./budget-slider.js";
import { createFitView } from "./fit-view.js";
import { openLog } from "./log-view.js";
import { createSettingsCard } from "./settings-card.js";

// The slider's maximum for each required token.
const SLIDER_RANGE_FACTOR = 1.1;
const REFUSAL_SLIDER_RANGE_FACTOR = 1.5;
// An edit that removes more than this fraction of the text replaces the request.
const MAX_EDITED_FRACTION = 0.5;

// The state and the elements belong to the module, so that they survive a visit to another page.
let sample;
let lengthBeforeEdit = 0;
let selectedLengthBeforeEdit = 0;

const refreshResult = coalesceCalls(fitRequest, (isPending) => fitView.setPending(isPending));
const requestEditor = createEditor(
  "Request JSON",
  12,
  "Paste or drop the JSON body of an OpenAI, Anthropic or Gemini request",
);
const documentsEditor = createEditor("Documents JSON", 5, '["A passage", {"title": "Another", "text": "…"}]');
const budgetSlider = createBudgetSlider(refreshResult);
const settingsCard = createSettingsCard(refreshResult);
const fitView = createFitView(setBudget);
const viewElement = renderLayout();

requestEditor.onbeforeinput = () => {
  lengthBeforeEdit = requestEditor.value.length;
  selectedLengthBeforeEdit = requestEditor.selectionEnd - requestEditor.selectionStart;
};
requestEditor.oninput = () => {
  const isReplaced = selectedLengthBeforeEdit > MAX_EDITED_FRACTION * lengthBeforeEdit || !requestEditor.value.trim();
  if (isReplaced) clearRequestValues();
  else if (!containsSample(requestEditor.value)) clearSampleValues();
  refreshResult();
};

export const subtitle = "Change the budget and see what is kept, shortened and dropped. Nothing is sent to a model.";

export async function renderView() {
  if (!sample) await loadSample();
  return { element: viewElement, actions: fitView.copyButtons };
}

function createEditor(ariaLabel, rows, placeholder) {
  return h("textarea.code", { ariaLabel, rows, placeholder, spellcheck: false, oninput: refreshResult });
}

function setBudget(tokenCount) {
  budgetSlider.value = tokenCount;
  refreshResult();
}

async function fitRequest() {
  try {
    requireValidInputs(viewElement);
    const { model, settings } = settingsCard.getFields();
    const body = {
      request: requestEditor.value,
      documents: documentsEditor.value,
      model,
      settings: { ...settings, max_input: budgetSlider.value },
    };
    const result = requestEditor.value.trim() ? await postJson("fit", body) : null;
    fitView.showResult(result);
    if (result) showLimits(result);
  } catch (error) {
    fitView.showError(error.message);
  }
}

/** Shows the effective settings, and sets the slider's range to cover the whole request. */
function showLimits(result) {
  const { report, refusal } = result;
  settingsCard.showEffectiveValues(result);
  if (refusal) {
    budgetSlider.setRange(Math.max(budgetSlider.max, refusal.needed * REFUSAL_SLIDER_RANGE_FACTOR));
    return;
  }
  const requiredTokens = (report.input_tokens_before * report.upper) / Math.max(1, report.input_tokens);
  budgetSlider.setRange(requiredTokens * SLIDER_RANGE_FACTOR, report.input_budget);
}

async function loadSample() {
  const { request, documents, budget } = JSON.parse(await fetchText("static/samples/request.json"));
  sample = { budget, documents: JSON.stringify(documents, null, 2), messages: request.messages, isLoaded: true };
  requestEditor.value = JSON.stringify(request, null, 2);
  documentsEditor.value = sample.documents;
  settingsCard.clearModel();
  setBudget(budget);
}

/** Returns whether `text` is still the sample, perhaps with small edits. It detects a gradual replacement. */
function containsSample(text) {
  const contents = sample.messages.filter(({ content }) => content).map(({ content }) => JSON.stringify(content));
  const removedContents = contents.filter((content) => !text.includes(content));
  return removedContents.length <= MAX_EDITED_FRACTION * contents.length;
}

/** Clears the sample's documents and budget if they are unchanged, because they do not apply to another request. */
function clearSampleValues() {
  if (!sample.isLoaded) return;
  sample.isLoaded = false;
  if (documentsEditor.value === sample.documents) documentsEditor.value = "";
  if (budgetSlider.value === sample.budget) budgetSlider.value = null;
}

function clearRequestValues() {
  clearSampleValues();
  settingsCard.clearModel();
}

/** Opens `file` as a request, as documents or as a log, depending on its content. */
async function openAnyFile([file]) {
  try {
    const text = await readFile(file, "readAsText");
    const kind = await postJson("detect", { text });
    if (kind === "log") {
      location.hash = "#playground?view=log";
      await openLog(file.name, text);
      return;
    }
    if (kind === "documents") {
      documentsEditor.value = text;
      showToast(`Opened ${file.name} as documents`);
    } else {
      clearRequestValues();
      requestEditor.value = text;
    }
    refreshResult();
  } catch (error) {
    showFileError(file, error);
  }
}

async function openDocuments([file]) {
  try {
    documentsEditor.value = await readFile(file, "readAsText");
    refreshResult();
  } catch (error) {
    showFileError(file, error);
  }
}

function showFileError(file, error) {
  fitView.showError(`${file.name}: ${error.message}`);
  fitView.setPending(false);
}

function renderLayout() {
  const requestActions = [createButton("Sample", loadSample), createFilePicker("Open", openAnyFile)];
  const documentActions = ["optional", createFilePicker("Open", openDocuments)];
  const inputCards = [
    acceptDrops(createCard("Request", requestActions, requestEditor), openAnyFile),
    acceptDrops(createCard("Documents", documentActions, documentsEditor), openDocuments),
    settingsCard.element,
  ];
  const resultCards = [
    createCard("Budget", "input tokens", budgetSlider.element, fitView.summaryElement),
    fitView.resultCard,
  ];
  return h("div.split.wide-right", {}, h("div.stack", {}, inputCards), h("div.stack", {}, resultCards));
}
