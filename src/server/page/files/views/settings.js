// The system prompt, sampling and the theme. Each change is kept at once.

import { byId, html } from "../dom.js";
import * as format from "../format.js";
import { onDevice } from "../preferences.js";

// `name` is the request's field. Without a slider, a field takes whole numbers.
const SAMPLING = [
  { name: "temperature", label: "Temperature", min: 0, max: 1000, slider: [0, 2] },
  { name: "top_p", label: "Top p", min: 0, max: 1, slider: [0, 1] },
  { name: "min_p", label: "Min p", min: 0, max: 1, slider: [0, 1] },
  { name: "presence_penalty", label: "Presence penalty", min: -2, max: 2, slider: [-2, 2] },
  { name: "frequency_penalty", label: "Frequency penalty", min: -2, max: 2, slider: [-2, 2] },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 100, slider: [1, 2] },
  { name: "top_k", label: "Top k", min: 0, max: 2 ** 31 - 1, blank: "all" },
  { name: "max_tokens", label: "Max tokens", min: 1, max: 2 ** 31 - 1, blank: "no limit" },
  { name: "thinking_token_budget", label: "Thinking budget", min: 0, max: 2 ** 31 - 1, blank: "no limit" },
  { name: "seed", label: "Seed", min: 0, max: Number.MAX_SAFE_INTEGER, blank: "random" },
];
const NAMES = ["system", "thinking", "theme", ...SAMPLING.map(({ name }) => name)];

// The slider is for pointers: a keyboard has the field.
function renderField({ name, label, min, max, slider, blank }) {
  const field = html("input", {
    name,
    type: "number",
    min,
    max,
    step: slider ? "any" : 1,
    placeholder: blank ?? "",
  });
  if (!slider) return html("label", {}, label, field);
  const input = ({ target }) => {
    field.value = target.value;
  };
  const attributes = {
    type: "range",
    min: slider[0],
    max: slider[1],
    step: 0.01,
    tabindex: -1,
    "aria-hidden": "true",
    input,
  };
  return html("label", {}, label, field, html("input", attributes));
}

export function openSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = form.elements;
  byId("sampling").append(...SAMPLING.map(renderField));

  function update() {
    document.documentElement.style.colorScheme = fields.theme.value.toLowerCase();
    for (const slider of form.querySelectorAll("[type=range]")) {
      const field = slider.previousSibling;
      slider.value = field.value || field.placeholder;
    }
  }

  function restore() {
    const saved = onDevice.get("settings") ?? {};
    for (const name of NAMES) fields[name].value = saved[name] ?? "";
    update();
  }

  function save() {
    const valid = NAMES.filter((name) => fields[name].validity.valid).map((name) => [
      name,
      fields[name].value,
    ]);
    onDevice.set("settings", { ...onDevice.get("settings"), ...Object.fromEntries(valid) });
    update();
  }

  form.addEventListener("input", save);
  byId("reset-sampling").addEventListener("click", () => {
    for (const { name } of SAMPLING) fields[name].value = "";
    save();
  });
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  // A bad value keeps the dialog open, with the browser's message at its field.
  dialog.addEventListener("cancel", (event) => form.reportValidity() || event.preventDefault());
  dialog.addEventListener("click", ({ target }) => target === dialog && form.requestSubmit());
  dialog.addEventListener("close", restore);
  window.addEventListener("storage", restore);
  restore();

  return {
    // Gives {system, sampling}, where `sampling` has the fields of a request.
    read() {
      const given = SAMPLING.filter(({ name }) => fields[name].value !== "");
      const sampling = Object.fromEntries(given.map(({ name }) => [name, fields[name].valueAsNumber]));
      if (fields.thinking.value)
        sampling.chat_template_kwargs = { enable_thinking: fields.thinking.value === "On" };
      return { system: fields.system.value, sampling };
    },
    showModel(model) {
      for (const { name, blank } of SAMPLING)
        fields[name].placeholder = model.default_sampling[name] || (blank ?? 0);
      const facts = {
        Model: model.id,
        Context: format.tokens(model.max_model_len),
        Fingerprint: model.system_fingerprint,
      };
      byId("server").replaceChildren(
        ...Object.entries(facts).flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]),
      );
      update();
    },
  };
}
