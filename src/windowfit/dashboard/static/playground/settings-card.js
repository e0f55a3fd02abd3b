// The settings that both views of the Playground offer, other than the input budget.

import { createCard, createField, createNumberInput, createSelect, createSwitch, createTable, h } from "../dom.js";
import { formatLabel } from "../format.js";

const SECTION_NAMES = ["documents", "tools", "tool_results", "history"];

/** `onChange` is called after the user changes a setting. */
export function createSettingsCard(onChange) {
  const settings = { sections: Object.fromEntries(SECTION_NAMES.map((name) => [name, {}])) };

  function createSetter(name, target = settings) {
    return (value) => {
      target[name] = value;
      onChange();
    };
  }

  function renderSectionRow(sectionName) {
    const label = formatLabel(sectionName);
    const createBoundInput = (bound) =>
      createNumberInput(null, createSetter(bound, settings.sections[sectionName]), {
        ariaLabel: `${label} ${bound}`,
        className: "narrow",
      });
    return [label, createBoundInput("min"), createBoundInput("max")];
  }

  const modelInput = h("input", { oninput: onChange, spellcheck: false });
  const windowInput = createNumberInput(null, createSetter("window"), { min: 1 });
  const outputInput = createNumberInput(null, createSetter("output"), { min: 1 });
  const marginInput = createNumberInput(null, createSetter("margin"));
  const cacheSwitch = createSwitch(true, createSetter("cache"));
  const sectionOptions = [["", "As configured"], ...SECTION_NAMES.map((name) => [name, formatLabel(name)])];
  const setFirstCutSection = (sectionName) => createSetter("cut_order")(sectionName ? [sectionName] : null);
  const fields = [
    createField("Model", modelInput),
    createField("Window", windowInput),
    createField("Output", outputInput, "If the request sets none"),
    createField("Margin", marginInput, "Left unused"),
    createField("Section to cut first", createSelect(sectionOptions, "", setFirstCutSection)),
    createField("Keep the prompt cache", cacheSwitch),
  ];
  const boundsTable = createTable(["Section", "Min", "Max"], SECTION_NAMES.map(renderSectionRow));
  const bounds = h("details", {}, h("summary", {}, "Minimum and maximum tokens by section"), boundsTable);

  return {
    element: createCard("Settings", null, h("div.fields", {}, fields), bounds),
    /** Returns the `model` and `settings` fields of a request to the server. */
    getFields: () => ({ model: modelInput.value.trim() || null, settings: structuredClone(settings) }),
    clearModel() {
      modelInput.value = "";
    },
    /** Shows the values of `result` as the placeholders of the empty fields. */
    showEffectiveValues({ cache, margin, report }) {
      cacheSwitch.checked = settings.cache ?? cache;
      marginInput.placeholder = margin;
      if (!report) return;
      modelInput.placeholder = report.model ?? "";
      windowInput.placeholder = report.window ?? "";
      outputInput.placeholder = report.output_reserve;
    },
  };
}
