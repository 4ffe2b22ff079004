// Where a message is written: at the foot of the page, or in place of one that is being edited.

import { readAttachment } from "../attachments.js";
import { byId, html, icon, iconButton } from "../dom.js";
import { clearNotices, notify } from "./notices.js";

const hasKeyboard = matchMedia("(pointer: fine)");

// On a touch screen Enter is the only way to a new line. An input method uses it to pick a word; Safari says
// so by the key code alone.
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  if (!hasKeyboard.matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

const isEmpty = ({ content, attachments }) => !content.trim() && attachments.length === 0;

// Lists the attachments, each with a button that removes it from the array.
function showAttachments(list, attachments, onRemove) {
  const renderFile = (file) => {
    const remove = () => {
      attachments.splice(attachments.indexOf(file), 1);
      showAttachments(list, attachments, onRemove);
      onRemove();
    };
    return html(
      "li",
      {},
      icon("file"),
      html("span", {}, file.name),
      iconButton("close", `Remove ${file.name}`, remove),
    );
  };
  list.replaceChildren(...attachments.map(renderFile));
}

export function openEditor(message, onSend, onCancel) {
  const attachments = [...message.attachments];
  const list = html("ul", { class: "files" });
  const textarea = html("textarea", {
    "aria-label": "Edited message",
    dir: "auto",
    rows: 1,
    keydown: submitOnEnter,
  });
  const submit = (event) => {
    event.preventDefault();
    const edited = { content: textarea.value, attachments };
    if (!isEmpty(edited)) onSend(edited);
  };
  const keydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) onCancel();
  };
  const choices = html(
    "div",
    { class: "choices" },
    html("button", { type: "button", click: onCancel }, "Cancel"),
    html("button", { class: "primary" }, "Send"),
  );
  textarea.value = message.content;
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("focus", () => fitHeight(textarea));
  showAttachments(list, attachments, () => textarea.focus());
  return html("form", { class: "editor", submit, keydown }, list, textarea, choices);
}

export function openComposer({ send, stop }) {
  const [prompt, button, picker] = ["prompt", "send", "picker"].map(byId);
  const attachments = [];
  let isBusy = null;
  let nReading = 0;

  const draft = () => ({ content: prompt.value, attachments: [...attachments] });
  const canSend = () => !isBusy && nReading === 0 && !isEmpty(draft());

  function updateButton() {
    button.disabled = !isBusy && !canSend();
  }

  function update() {
    showAttachments(byId("attachments"), attachments, () => {
      updateButton();
      prompt.focus();
    });
    fitHeight(prompt);
    updateButton();
  }

  async function attach(files) {
    clearNotices();
    nReading++;
    updateButton();
    for (const file of files) {
      try {
        attachments.push(await readAttachment(file));
      } catch (error) {
        notify(`${file.name} was not attached: ${error.message}.`, { detail: error.cause?.message });
      }
    }
    nReading--;
    update();
  }

  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!canSend()) return;
    send(draft());
    prompt.value = "";
    attachments.length = 0;
    update();
  });
  button.addEventListener("click", (event) => {
    if (!isBusy) return;
    event.preventDefault();
    if (event.detail < 2) stop(); // the second half of a double click on Send is no wish to stop
  });
  prompt.addEventListener("keydown", submitOnEnter);
  prompt.addEventListener("input", update);
  // Word processors put a picture of the copied text beside the text.
  prompt.addEventListener("paste", ({ clipboardData }) => {
    if (clipboardData.files.length && !clipboardData.getData("text/plain")) attach([...clipboardData.files]);
  });
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = "";
  });
  for (const type of ["dragover", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }

  return {
    // Not on a phone, where the keyboard would cover half of the page.
    focus() {
      if (hasKeyboard.matches) prompt.focus();
    },
    setBusy(value) {
      if (value === isBusy) return;
      isBusy = value;
      button.ariaLabel = button.title = isBusy ? "Stop" : "Send";
      button.replaceChildren(icon(isBusy ? "stop" : "send"));
      updateButton();
    },
  };
}
