// A reply as its tokens, coloured by their probabilities, with the alternatives to the one that is pointed
// at.

import { html } from "../dom.js";
import * as format from "../format.js";

const BANDS = [0.9, 0.5, 0.2, 0.05, 0]; // the least probability of each colour
const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

const bandOf = (token) => BANDS.findIndex((least) => Math.exp(token.logprob) >= least);
const visible = (name) => name.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

function renderLegend() {
  const label = (least, band) => (least ? `≥ ${100 * least}%` : `< ${100 * BANDS[band - 1]}%`);
  const swatches = BANDS.map((least, band) => html("span", { class: `band-${band}` }, label(least, band)));
  return html("p", { class: "legend" }, "Probability", swatches);
}

function renderCandidate({ name, logprob }, isChosen) {
  const probability = Math.exp(logprob);
  const bar = html("span", { class: "bar" });
  bar.style.setProperty("--share", probability);
  const parts = [html("code", {}, visible(name)), bar, html("span", {}, format.percent(probability))];
  return html("li", { class: isChosen && "chosen" }, parts);
}

function renderDetails(token, position) {
  // Alternatives come without ids, and two tokens may have one name.
  const isToken = (other) => other.name === token.name && other.logprob === token.logprob;
  const chosen = token.best.find(isToken) ?? token;
  const candidates = chosen === token ? [...token.best.slice(0, -1), token] : token.best;
  return [
    html("p", {}, `Token ${position + 1} · id ${token.id} · logprob ${token.logprob}`),
    html(
      "ol",
      {},
      candidates.map((candidate) => renderCandidate(candidate, candidate === chosen)),
    ),
  ];
}

export function tokensView(reply) {
  const spans = [];
  const details = html("div", { class: "details", "aria-live": "polite" });
  let position = -1;

  function select(wanted) {
    if (wanted < 0 || wanted === position) return;
    spans[position]?.classList.remove("selected");
    position = wanted;
    spans[position].classList.add("selected");
    details.replaceChildren(...renderDetails(reply.tokens[position], position));
  }

  function keydown(event) {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    select(Math.max(0, Math.min(position + STEPS[event.key], spans.length - 1)));
    spans[position].scrollIntoView({ block: "nearest" });
  }

  const point = (event) => select(spans.indexOf(event.target));
  const label = "Tokens; the arrow keys choose one";
  const text = html("div", {
    class: "text",
    role: "group",
    "aria-label": label,
    tabindex: 0,
    keydown,
    pointermove: point,
    click: point,
  });
  return {
    element: html("div", { class: "tokens" }, renderLegend(), text, details),
    update() {
      for (const token of reply.tokens.slice(spans.length)) {
        const mark = token.text.startsWith("\n") ? " newline" : "";
        spans.push(html("span", { class: `band-${bandOf(token)}${mark}` }, token.text));
        text.append(spans.at(-1));
      }
      if (position < 0) select(0);
    },
  };
}
