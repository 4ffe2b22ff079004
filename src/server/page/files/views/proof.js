// What came of running a reply again from a cold cache.

import { html, icon } from "../dom.js";
import * as format from "../format.js";

function renderRun(name, { nPrompt, nReused, firstTokenSeconds, checksum }) {
  const reused = nReused === undefined ? "not told" : `${format.count(nReused)} of ${format.count(nPrompt)}`;
  const cells = [reused, format.seconds(firstTokenSeconds), html("code", {}, checksum)];
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, name),
    cells.map((cell) => html("td", {}, cell)),
  );
}

// Gives a class, a headline and its explanation.
export function verdictOf({ error, runs, difference }) {
  if (error) return ["unknown", "The cold run failed.", `${error[0].toUpperCase()}${error.slice(1)}`];
  const [first, cold] = runs;
  if (difference < 0)
    return ["equal", "The bits are equal.", `Compared: ${format.tokens(first.nTokens)} and every logprob.`];
  const headline = `The runs differ from token ${format.count(difference + 1)} on.`;
  if (first.fingerprint === cold.fingerprint) return ["unequal", headline, "That is a fault in idem."];
  return [
    "unknown",
    headline,
    `The server's fingerprint was ${first.fingerprint}, and is now ${cold.fingerprint}.`,
  ];
}

export function renderProof(proof) {
  const [kind, headline, explanation] = verdictOf(proof);
  const heads = ["", "Reused", "First token", "Checksum"].map((text) => html("th", { scope: "col" }, text));
  const rows = proof.runs && [renderRun("Reply", proof.runs[0]), renderRun("Cold", proof.runs[1])];
  return html(
    "div",
    { class: `proof ${kind}` },
    html(
      "p",
      {},
      icon(kind === "equal" ? "check" : "close"),
      html("span", {}, html("strong", {}, headline), ` ${explanation}`),
    ),
    rows && html("table", {}, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, rows)),
  );
}

export function renderProgress(nDone, nTokens) {
  const text = `Running again with an empty cache: ${format.count(nDone)} of ${format.tokens(nTokens)}`;
  return html(
    "div",
    { class: "proof" },
    html("p", {}, text),
    html("progress", { value: nDone, max: nTokens }),
  );
}
