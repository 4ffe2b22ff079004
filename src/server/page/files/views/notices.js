// What the page has to tell the user.

import { byId, html, iconButton } from "../dom.js";

// It stays until it is closed or the user moves on. With a `label`, it has a button that calls `run`.
export function notify(text, { detail, label, run } = {}) {
  const box = byId("notices");
  if ([...box.children].some((other) => other.textContent.startsWith(text))) return;
  const act = () => {
    notice.remove();
    run();
  };
  const notice = html(
    "div",
    { class: "notice" },
    html("span", {}, text, detail && html("small", {}, detail)),
    label && html("button", { type: "button", click: act }, label),
    iconButton("close", "Dismiss", () => notice.remove()),
  );
  box.append(notice);
}

export const clearNotices = () => byId("notices").replaceChildren();

// For screen readers alone.
export function announce(text) {
  byId("announcer").textContent = text;
}
