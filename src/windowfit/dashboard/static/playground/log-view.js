// The Playground's Agent log view: replays a log at an adjustable budget, and shows the request of each step.

import { coalesceCalls, fetchText, postJson, postWithProgress } from "../api.js";
import {
  createButton,
  createCard,
  createEmptyState,
  createErrorNotice,
  createNotice,
  createNumberInput,
  h,
  requireValidInputs,
  setChildren,
} from "../dom.js";
import { acceptDrops, createFilePicker, readFile } from "../files.js";
import { formatCount, formatInteger } from "../format.js";
import { createBudgetSlider } from "./budget-slider.js";
import { createFitView } from "./fit-view.js";
import { describeStep, renderStepCharts, renderTotals } from "./replay-summary.js";
import { createSettingsCard } from "./settings-card.js";

const LOG_NOT_CACHED_STATUS = 409;
const REPLAY_DELAY_MS = 300;
const MAX_COMPARED_BUDGETS = 4;
const SLIDER_RANGE_FACTOR = 1.25;
const LOG_LOCATIONS = {
  "Claude Code": "~/.claude/projects/*/*.jsonl",
  Codex: "~/.codex/sessions/*/*/*/rollout-*.jsonl",
  pi: "~/.pi/agent/sessions/*/*.jsonl",
};

// The state and the elements belong to the module, so that they survive a visit to another page.
let log = null;
let replay = null;
let comparedSeries = [];
let replayController = new AbortController();

const refreshStep = coalesceCalls(fitStep, (isPending) => fitView.setPending(isPending));
const budgetSlider = createBudgetSlider(refreshAll, { required: true });
const settingsCard = createSettingsCard(handleSettingsChange);
const fitView = createFitView();
const stepSlider = h("input", { type: "range", ariaLabel: "Step", min: 1 });
const stepInput = createNumberInput(1, showStep, { min: 1, required: true, ariaLabel: "Step number" });
const previousButton = createButton("Previous", () => selectStep(stepSlider.valueAsNumber - 1));
const nextButton = createButton("Next", () => selectStep(stepSlider.valueAsNumber + 1));
const stepCountElement = h("span");
const stepUsageElement = h("p.muted");
const progressElement = h("span", { role: "status" });
const statusElement = h("div.stack");
const descriptionElement = h("div.stack");
const totalsElement = h("div.stack");
const chartsElement = h("div.split");
const emptyElement = renderNoLog();
const layoutElement = renderLayout();
const viewElement = acceptDrops(h("div.stack", {}, statusElement, emptyElement, layoutElement), openLogFile);

stepSlider.oninput = () => selectStep(stepSlider.valueAsNumber);
fitView.setPending(false);

export const subtitle = "Replay an agent's log at a budget, and see each request. Nothing is sent to a model.";
export const renderView = () => ({ element: viewElement, actions: fitView.copyButtons });

export async function openLog(name, text) {
  setChildren(statusElement, createNotice(`Reading ${name}…`));
  try {
    const description = await postJson("log/open", { name, text });
    log = { ...description, name, text };
  } catch (error) {
    setChildren(statusElement, createErrorNotice(error.message));
    return;
  }
  setChildren(statusElement);
  setChildren(descriptionElement, renderDescription(log));
  setChildren(stepCountElement, `of ${formatInteger(log.call_count)}`);
  setChildren(totalsElement);
  setChildren(chartsElement);
  emptyElement.hidden = true;
  layoutElement.hidden = false;
  settingsCard.clearModel();
  budgetSlider.value = log.max_input;
  budgetSlider.setRange(Math.max(log.max_size, log.max_input) * SLIDER_RANGE_FACTOR);
  stepSlider.max = log.call_count;
  stepInput.max = log.call_count;
  stepInput.value = log.call_count;
  handleSettingsChange();
}

async function openLogFile([file]) {
  try {
    await openLog(file.name, await readFile(file, "readAsText"));
  } catch (error) {
    setChildren(statusElement, createErrorNotice(`${file.name}: ${error.message}`));
  }
}

async function openSample() {
  const { request } = JSON.parse(await fetchText("static/samples/request.json"));
  await openLog("Sample conversation", JSON.stringify(request));
}

/** Calls `post` with the log's digest and the settings, and again with its text if the server has not cached it. */
async function postLog(post) {
  requireValidInputs(settingsCard.element, budgetSlider.element);
  const { name, digest, text } = log;
  const body = { name, max_input: budgetSlider.value, ...settingsCard.getFields() };
  try {
    return await post({ ...body, digest });
  } catch (error) {
    if (error.status !== LOG_NOT_CACHED_STATUS) throw error;
    return post({ ...body, text });
  }
}

function handleSettingsChange() {
  comparedSeries = [];
  refreshAll();
}

/** Fits the selected step now, and replays the log once the input pauses. A running replay is cancelled. */
function refreshAll() {
  replay = null;
  replayController.abort();
  replayController = new AbortController();
  const { signal } = replayController;
  showProgress("Replaying…");
  setTimeout(() => replayLog(signal), REPLAY_DELAY_MS);
  showStep();
}

async function replayLog(signal) {
  const onProgress = (completedCount, totalCount) =>
    showProgress(`Replaying: ${formatInteger(completedCount)} of ${formatCount(totalCount, "call")}`);
  try {
    replay = await postLog((body) => postWithProgress("log/replay", body, onProgress, signal));
    const [series] = replay.budgets;
    const otherSeries = comparedSeries.filter((other) => other.max_input !== series.max_input);
    comparedSeries = [...otherSeries, series].slice(-MAX_COMPARED_BUDGETS);
    setChildren(totalsElement, renderTotals(replay, comparedSeries));
    showReplayedStep();
  } catch (error) {
    if (signal.aborted) return;
    setChildren(totalsElement, createErrorNotice(error.message));
    setChildren(chartsElement);
  }
  showProgress(null);
}

function showProgress(text) {
  setChildren(progressElement, text ?? "input tokens");
  for (const element of [totalsElement, chartsElement]) element.ariaBusy = text ? "true" : null;
}

function selectStep(step) {
  stepInput.value = step;
  showStep();
}

function showStep() {
  if (stepInput.validity.valid) stepSlider.value = stepInput.value;
  previousButton.disabled = stepSlider.valueAsNumber === 1;
  nextButton.disabled = stepSlider.valueAsNumber === log.call_count;
  showReplayedStep();
  refreshStep();
}

function showReplayedStep() {
  const step = stepSlider.valueAsNumber;
  setChildren(stepUsageElement, replay ? describeStep(replay, step) : "Cache hits and cost follow the replay.");
  if (replay) setChildren(chartsElement, renderStepCharts(replay, step, selectStep));
}

async function fitStep() {
  try {
    requireValidInputs(stepInput.parentElement);
    const step = stepInput.valueAsNumber;
    const result = await postLog((body) => postJson("log/step", { ...body, step }));
    fitView.showResult(result);
    settingsCard.showEffectiveValues(result);
  } catch (error) {
    fitView.showError(error.message);
  }
}

function renderDescription({ name, source, models, warning, call_count: callCount, unlogged_tokens: unloggedTokens }) {
  const unloggedNote =
    `Each call also had ${formatCount(unloggedTokens, "token")} of instructions and tools that the log omits. ` +
    "They are never cut. The budget, totals and charts include them; the request of a step does not.";
  return [
    h("strong.wrap", {}, name),
    h("p.muted.wrap", {}, [source, formatCount(callCount, "call"), ...models].join(" · ")),
    warning && createNotice(warning, "warn"),
    unloggedTokens > 0 && h("small", {}, unloggedNote),
  ];
}

function renderNoLog() {
  const locations = Object.entries(LOG_LOCATIONS).map(([client, path]) =>
    h("div", {}, h("dt", {}, client), h("dd", {}, h("code", {}, path))),
  );
  return createEmptyState(
    "Drop an agent's log here",
    h("p.muted", {}, "A session of one of these agents, a request with its history, or JSON Lines of requests."),
    h("dl.single-column", {}, locations),
    h("div.row", {}, createFilePicker("Open a log", openLogFile), createButton("Try a sample conversation", openSample)),
  );
}

function renderLayout() {
  const inputCards = [createCard("Log", createFilePicker("Open", openLogFile), descriptionElement), settingsCard.element];
  const stepControls = h("div.slider", {}, stepSlider, stepInput);
  const stepActions = [stepCountElement, previousButton, nextButton];
  const resultCards = [
    createCard("Budget", progressElement, budgetSlider.element, totalsElement),
    chartsElement,
    createCard("Step", stepActions, stepControls, stepUsageElement, fitView.summaryElement),
    fitView.resultCard,
  ];
  const columns = [h("div.stack", {}, inputCards), h("div.stack", {}, resultCards)];
  return h("div.split.wide-right", { hidden: true }, columns);
}
