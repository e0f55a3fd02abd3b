// The input budget, as a slider and a number field that show the same value.

import { createNumberInput, h } from "../dom.js";

const MAX_ROUNDING_TOKENS = 100;

/** `onChange` is called after the user changes `value`, which is null while the field is empty. */
export function createBudgetSlider(onChange, inputProperties) {
  const slider = h("input", { type: "range", ariaLabel: "Input budget", min: 10, max: 8000, step: 10 });
  const handleTyping = (tokenCount) => {
    if (tokenCount != null) slider.value = tokenCount;
    onChange();
  };
  const input = createNumberInput(null, handleTyping, {
    min: 1,
    ariaLabel: "Input budget in tokens",
    ...inputProperties,
  });
  slider.oninput = () => {
    input.value = slider.value;
    onChange();
  };
  return {
    element: h("div.slider", {}, slider, input),
    get value() {
      return input.value === "" ? null : input.valueAsNumber;
    },
    set value(tokenCount) {
      input.value = tokenCount ?? "";
      if (tokenCount != null) slider.value = tokenCount;
    },
    get max() {
      return Number(slider.max);
    },
    /** Extends the slider to `maxTokens`. `defaultTokens` is the budget that applies while the field is empty. */
    setRange(maxTokens, defaultTokens) {
      slider.max = Math.ceil(maxTokens / MAX_ROUNDING_TOKENS) * MAX_ROUNDING_TOKENS;
      slider.value = this.value ?? defaultTokens ?? slider.value;
      input.placeholder = defaultTokens ?? "";
    },
  };
}
