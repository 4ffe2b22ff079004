// Colours for comments, strings, numbers and keywords. Languages differ here only in their comments.

import { html } from "../dom.js";

const KEYWORDS = `and as async await break case catch class const continue def default defer do done elif
  else end enum esac except export extends false False fi finally fn for from func function if impl import
  in interface is lambda let match mut new nil None not null or package pass private pub public raise return
  select self static struct switch then this throw trait true True try type typedef use var void where while
  with yield`;

function grammar(comment, flags = "") {
  const parts = {
    comment: comment.source,
    string: /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![&<])'(?:\\.|[^'\\\n]){0,500}'|`[^`]*`?/.source,
    number: /\b\d[\w.]*/.source,
    keyword: `\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b`,
  };
  const groups = Object.entries(parts).map(([name, pattern]) => `(?<${name}>${pattern})`);
  return new RegExp(groups.join("|"), `g${flags}`);
}

const GRAMMARS = [
  [/^(?:py|python|sh|bash|zsh|shell|ruby|r|ya?ml|toml|cmake|makefile|dockerfile)$/, grammar(/(?<!\S)#.*/)],
  [
    /^(?:c|cpp|c\+\+|cuda|cs|csharp|go|java|kotlin|swift|rust|php|jsx?|javascript|tsx?|typescript|jsonl?)$/,
    grammar(/\/\/.*|\/\*[^]*?(?:\*\/|$)/),
  ],
  [/^(?:sql|lua)$/, grammar(/--.*/, "i")],
];

// Gives a list of elements and strings, whose text is the code.
export function highlight(code, language) {
  const pattern = GRAMMARS.find(([names]) => names.test(language.toLowerCase()))?.[1];
  const nodes = [];
  let at = 0;
  for (const { 0: source, index, groups } of pattern ? code.matchAll(pattern) : []) {
    const kind = Object.keys(groups).find((name) => groups[name]);
    nodes.push(code.slice(at, index), html("span", { class: kind }, source));
    at = index + source.length;
  }
  return [...nodes, code.slice(at)];
}
