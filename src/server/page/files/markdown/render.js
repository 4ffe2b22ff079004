// Markdown's blocks as elements.

import { copyButton, html, setChildren } from "../dom.js";
import { parseBlocks } from "./blocks.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./inline.js";
import { renderMath } from "./math.js";

function renderCode({ label, text }) {
  const caption = html(
    "figcaption",
    {},
    html("span", {}, label),
    copyButton("Copy the code", () => text),
  );
  return html(
    "figure",
    { class: "code" },
    caption,
    html("pre", {}, html("code", {}, highlight(text, label.split(" ")[0]))),
  );
}

// A cell has no other way to break a line than <br>.
function renderTable({ head, sides, rows }) {
  const renderCell = (tag, text, side) =>
    html(tag, { class: side }, renderInline(text.replace(/<br ?\/?>/g, "\n")));
  const renderRow = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((text, i) => renderCell(tag, text, sides[i] ?? "left")),
    );
  const body = html(
    "tbody",
    {},
    rows.map((cells) => renderRow("td", cells)),
  );
  return html("div", { class: "table" }, html("table", {}, html("thead", {}, renderRow("th", head)), body));
}

const renderItem = ({ number, blocks }) => html("li", { value: number ?? false }, blocks.map(renderBlock));

const RENDERERS = {
  paragraph: ({ text }) => html("p", { dir: "auto" }, renderInline(text.trimEnd())),
  heading: ({ level, text }) => html(`h${Math.min(level + 1, 6)}`, { dir: "auto" }, renderInline(text)),
  rule: () => html("hr"),
  quote: ({ blocks }) => html("blockquote", {}, blocks.map(renderBlock)),
  bulleted: ({ items }) => html("ul", {}, items.map(renderItem)),
  numbered: ({ items }) => html("ol", {}, items.map(renderItem)),
  math: ({ text }) => renderMath(text, true),
  code: renderCode,
  table: renderTable,
};

const renderBlock = (block) => RENDERERS[block.kind](block);

// Gives a function that shows a text in the container. As the text grows, blocks that have not changed keep
// their elements.
export function markdownView(container) {
  let shownText = "";
  let shown = [];
  return (text) => {
    if (text === shownText) return;
    shownText = text;
    shown = parseBlocks(text).map((block, i) => {
      const key = JSON.stringify(block);
      return shown[i]?.key === key ? shown[i] : { key, element: renderBlock(block) };
    });
    setChildren(
      container,
      shown.map(({ element }) => element),
    );
  };
}
