// One message. A view is {element, update}; update takes {siblings, run}, where `run` is what the
// conversation is running, if anything.

import { copyButton, html, icon, iconButton, setChildren, setText } from "../dom.js";
import * as format from "../format.js";
import { markdownView } from "../markdown/render.js";
import { openEditor } from "./composer.js";
import { renderProgress, renderProof } from "./proof.js";
import { tokensView } from "./tokens.js";

const LEAST_TIMED_TOKENS = 16; // of a prompt; the time for fewer is mostly that of the round trip

function branchesView(message, actions) {
  let all = [];
  const go = (step) => actions.choose(all[all.indexOf(message) + step]);
  const previous = iconButton("previous", "Previous version", () => go(-1));
  const next = iconButton("next", "Next version", () => go(1));
  const place = html("span");
  const element = html("span", { class: "branches" }, previous, place, next);
  return {
    element,
    update({ siblings, run }) {
      all = siblings;
      element.hidden = all.length < 2;
      previous.disabled = Boolean(run) || all[0] === message;
      next.disabled = Boolean(run) || all.at(-1) === message;
      setText(place, `${all.indexOf(message) + 1} / ${all.length}`);
    },
  };
}

function renderAttachment({ name, text }) {
  return html(
    "details",
    { class: "file" },
    html("summary", {}, icon("file"), html("span", {}, name)),
    text && html("pre", {}, text),
  );
}

export function userView(message, actions) {
  const branches = branchesView(message, actions);
  const edit = iconButton("edit", "Edit", () => {
    const send = (edited) => {
      if (edit.disabled) return;
      close();
      actions.send(edited, message.parent);
    };
    element.replaceChildren(openEditor(message, send, close));
    element.querySelector("textarea").focus();
  });
  const parts = [
    ...message.attachments.map(renderAttachment),
    html("div", { class: "bubble", dir: "auto" }, message.content),
    html(
      "div",
      { class: "actions" },
      branches.element,
      copyButton("Copy", () => message.content),
      edit,
    ),
  ];
  const element = html("article", { class: "user", "aria-label": "You" }, parts);

  function close() {
    element.replaceChildren(...parts);
    edit.focus();
  }

  return {
    element,
    update(state) {
      branches.update(state);
      edit.disabled = Boolean(state.run);
    },
  };
}

// Pairs of a figure and what it means. The first token comes out of the prompt's last pass.
function figuresOf({ tokens, seed, nPrompt, nReused, firstTokenSeconds, lastTokenSeconds }) {
  if (tokens.length === 0) return [];
  const decodeSeconds = lastTokenSeconds - firstTokenSeconds;
  const hasUsage = nReused !== undefined; // it comes at the end
  const nRead = hasUsage ? nPrompt - nReused : 0;
  return [
    [format.tokens(tokens.length), "Generated, with the reasoning"],
    decodeSeconds > 0 && [
      `${format.rate((tokens.length - 1) / decodeSeconds)} tok/s`,
      "The speed of generating",
    ],
    [
      `first in ${format.seconds(firstTokenSeconds)}`,
      "The time to the first token, with any wait in the queue",
    ],
    nRead >= LEAST_TIMED_TOKENS && [
      `prompt ${format.rate(nRead / firstTokenSeconds)} tok/s`,
      `${format.tokens(nRead)} read in the time to the first token`,
    ],
    hasUsage && [
      `${format.count(nReused)} of ${format.count(nPrompt)} reused`,
      "The prompt's tokens that came from the cache",
    ],
    [`seed ${seed}`, "This seed and these settings give this reply again"],
  ].filter(Boolean);
}

// Empty for a reply that ended by itself.
export function describeEnding({ ending, error }) {
  if (ending === "failed") return `No full reply: ${error}`;
  if (ending === "length")
    return "Cut off: the reply reached its limit of tokens, or the end of the context.";
  if (ending === "stopped") return "Stopped.";
  return ending ? "" : "Unfinished: the tab that asked for it was closed, or is still receiving it.";
}

function reasoningView(reply) {
  const summary = html("summary");
  const body = html("div", { class: "markdown" });
  const show = markdownView(body);
  const element = html("details", { class: "reasoning", toggle: () => show(reply.reasoning) }, summary, body);
  return {
    element,
    update(isThinking) {
      element.classList.toggle("live", isThinking);
      setText(
        summary,
        `${isThinking ? "Thinking" : "Thought"} for ${format.seconds(reply.reasoningSeconds)}`,
      );
      if (element.open) show(reply.reasoning);
    },
  };
}

export function replyView(reply, actions) {
  const [branches, reasoning, tokens] = [
    branchesView(reply, actions),
    reasoningView(reply),
    tokensView(reply),
  ];
  const answer = html("div", { class: "markdown answer" });
  const showAnswer = markdownView(answer);
  const waiting = html("p", { class: "waiting" }, "Reading the prompt");
  const ending = html("p", { class: "ending" });
  const figures = html("ul", { class: "figures" });
  const copy = copyButton("Copy", () => reply.content);
  const again = iconButton("again", "Another reply", () => actions.regenerate(reply));
  const colour = html(
    "button",
    { class: "quiet", "aria-label": "Probabilities", "aria-pressed": "false" },
    icon("tokens"),
    html("span", { class: "wide" }, "Probabilities"),
  );
  const cold = html(
    "button",
    { class: "quiet", click: () => actions.repeat(reply) },
    icon("cold"),
    "Run again cold",
  );
  const buttons = html("div", { class: "actions" }, branches.element, copy, again, colour, cold);
  const element = html("article", { class: "reply", "aria-label": "The model" });
  let state;

  function update(newState) {
    state = newState;
    const run = state.run?.message === reply ? state.run : null;
    const isGrowing = run?.kind === "reply";
    const hasTokens = reply.tokens.length > 0;
    const isColoured = colour.ariaPressed === "true";
    branches.update(state);
    again.disabled = Boolean(state.run);
    cold.disabled = Boolean(state.run);
    copy.hidden = colour.hidden = !hasTokens;
    cold.hidden = !hasTokens || !(reply.ending || isGrowing); // another tab may still be writing it
    if (reply.reasoning) reasoning.update(isGrowing && !reply.content);
    if (isColoured) tokens.update();
    else showAnswer(reply.content);
    setText(ending, isGrowing ? "" : describeEnding(reply));
    ending.classList.toggle("failed", reply.ending === "failed");
    figures.replaceChildren(...figuresOf(reply).map(([text, title]) => html("li", { title }, text)));
    element.ariaBusy = isGrowing;
    const body = isColoured ? [tokens.element] : [reply.reasoning && reasoning.element, answer];
    const proof =
      run?.kind === "cold"
        ? renderProgress(run.nDone, reply.tokens.length)
        : reply.proof && renderProof(reply.proof);
    setChildren(
      element,
      [isGrowing && !hasTokens && waiting, ...body, ending, figures, buttons, proof].filter(Boolean),
    );
  }

  colour.addEventListener("click", () => {
    colour.ariaPressed = colour.ariaPressed !== "true";
    update(state);
    buttons.scrollIntoView({ block: "nearest" });
  });
  return { element, update };
}
