// Asking for the API key.

import { getKey, isKeyRemembered, setKey } from "../api.js";
import { byId } from "../dom.js";

export function openKeyDialog(onChange) {
  const dialog = byId("key");
  const form = dialog.querySelector("form");

  function ask(reason) {
    byId("key-reason").textContent = reason;
    if (dialog.open) return;
    form.elements.key.value = getKey();
    form.elements.remember.checked = isKeyRemembered();
    dialog.showModal();
    form.elements.key.select();
  }

  form.addEventListener("submit", () => {
    setKey(form.elements.key.value.trim(), form.elements.remember.checked);
    onChange();
  });
  byId("cancel-key").addEventListener("click", () => dialog.close());
  byId("open-key").addEventListener("click", () =>
    ask("It is needed only if the server was started with --api-key."),
  );
  return {
    askAfterRefusal: () =>
      ask(getKey() ? "The server did not accept this key." : "This server needs one of its API keys."),
  };
}
