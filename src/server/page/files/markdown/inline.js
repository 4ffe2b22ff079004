// Markdown within a block. Every search ahead is bounded, so that the time is linear in the text.

import { html } from "../dom.js";
import { renderMath } from "./math.js";

const MAX_OPEN = 16; // emphases that wait for their closing marks

const LINK_LABEL = /!?\[(?<label>(?:[^[\]]|\[[^[\]]{0,50}\]){0,500})\]/;
const LINK_TARGET = /\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "(?<title>[^"]{0,200})")?\)/;
const SPAN = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{0,2000}?[^`])\k<ticks>(?!`)/,
    /\$\$(?<display>[^$`]{1,2000})\$\$/,
    // Not "\[1\]", whose brackets are only escaped.
    /\\\[(?=\s|[^\]]{0,200}[\\^_=](?!\]))(?<bracketed>(?:(?!\\\[).){1,2000}?)\\\]/,
    /\\\((?<parenthesized>.{1,500}?)\\\)/,
    // Not "$5 and $10", nor "$HOME/$USER".
    /\$(?<dollars>(?!\s)[^$`\n]{1,500}(?<!\s)|(?=[^$]{0,500}[\\^_=]) [^$`\n]{1,500} )\$(?!\w)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    new RegExp(LINK_LABEL.source + LINK_TARGET.source),
    /<(?<enclosed>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()"'`*，。）]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?\]_~]))/,
    /(?<marks>\*+|_+|~{2,})/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

// Gives null for any other scheme, and for a relative address, which would lead to this server.
function link(target, children, title = "") {
  if (!/^(?:https?:\/\/|mailto:)/i.test(target) || !URL.canParse(target)) return null;
  const href = new URL(target).href;
  return html(
    "a",
    { href, title: `${title} ${href}`.trim(), target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

// An image becomes a link: loading it would tell its host whatever the model put in the address.
function renderSpan(source, groups, isInLink) {
  const { code, display, bracketed, parenthesized, dollars, escaped, label, target, title, enclosed, bare } =
    groups;
  if (code) return html("code", {}, code.replace(/^ (.+) $/s, "$1"));
  if (display ?? bracketed) return renderMath(display ?? bracketed, true);
  if (parenthesized ?? dollars) return renderMath(parenthesized ?? dollars, false);
  if (escaped) return escaped;
  if (isInLink) return source;
  if (target) return link(target, label ? renderInline(label, true) : target, title) ?? source;
  return link(enclosed ?? bare, enclosed ?? bare) ?? source;
}

// Closes what these marks can close, and leaves the rest as text, which may open an emphasis. In `open`, each
// entry has the index in `nodes` of marks that wait.
function addMarks(nodes, open, marks, before, after) {
  const touchesWord = (character) => marks[0] === "_" && /[\p{L}\p{N}]/u.test(character);
  const isProduct = marks[0] === "*" && /[\d)]/.test(before) && /[\d(]/.test(after);
  const canClose = /\S/.test(before) && !touchesWord(after) && !isProduct;
  const canOpen = /\S/.test(after) && !touchesWord(before) && !isProduct && marks.length <= 3;
  const isInside = canOpen && canClose && /[\p{L}\p{N}]/u.test(after); // as the stars before b in *a**b**c*
  let rest = marks;
  while (canClose && rest) {
    const fits = (index) =>
      nodes[index][0] === rest[0] && !(isInside && nodes[index].length + rest.length === 3);
    const place = open.findLastIndex(fits);
    if (place < 0) break;
    const index = open[place];
    const width = Math.min(nodes[index].length, rest.length, 2);
    const tag = rest[0] === "~" ? "del" : width === 2 ? "strong" : "em";
    nodes.push(html(tag, {}, nodes.splice(index + 1)));
    nodes[index] = nodes[index].slice(width);
    rest = rest.slice(width);
    open.length = nodes[index] ? place + 1 : place;
  }
  if (rest && canOpen && open.length < MAX_OPEN) open.push(nodes.length);
  nodes.push(rest);
}

// Gives a list of elements and strings.
export function renderInline(text, isInLink = false) {
  const nodes = [];
  const open = [];
  let at = 0;
  for (const { 0: source, index, groups } of text.matchAll(SPAN)) {
    nodes.push(text.slice(at, index));
    at = index + source.length;
    if (groups.marks) addMarks(nodes, open, source, text[index - 1] ?? " ", text[at] ?? " ");
    else nodes.push(renderSpan(source, groups, isInLink));
  }
  return [...nodes, text.slice(at)];
}
