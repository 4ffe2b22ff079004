// Splits Markdown into blocks, as plain data. HTML has no meaning here. A block that is still open, as while
// a reply streams, runs to the end.

const MAX_DEPTH = 12; // of lists and quotes; deeper ones stay text
const MAX_COLUMNS = 64;

const FENCE = /^( *)(?:(`{3,})([^`]*)|(~{3,})(?!~)(.*))$/s;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/s;
const RULE = /^ {0,3}(?:(?:- *){3,}|(?:\* *){3,}|(?:_ *){3,})$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const UNDERLINE = /^(?:={3,}|-{3,}) *$/;
const MATH_CLOSERS = new Map(Object.entries({ $$: "$$", "\\[": "\\]" }));

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));

// The first line from `start` on that passes the test, or the end.
function findLine(lines, start, test) {
  let at = start;
  while (at < lines.length && !test(lines[at], at)) at++;
  return at;
}

function splitRow(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const marks = splitRow(lines[at + 1]);
  const fits = marks.length > 0 && marks.length <= MAX_COLUMNS && marks.length === splitRow(lines[at]).length;
  return fits && marks.every((mark) => /^:?-+:?$/.test(mark));
}

function endsParagraph(lines, at) {
  const line = lines[at];
  const opens = [FENCE, HEADING, RULE, QUOTE, ITEM, UNDERLINE].some((pattern) => pattern.test(line));
  return opens || isBlank(line) || MATH_CLOSERS.has(line.trim()) || startsTable(lines, at);
}

// Each reader gives the block that starts at a line and the line after it, or null if there is none of its
// kind.

function readCode(lines, at) {
  const match = FENCE.exec(lines[at]);
  if (!match) return null;
  const fence = match[2] ?? match[4];
  const closer = new RegExp(`^ {0,${match[1].length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = findLine(lines, at + 1, (line) => closer.test(line));
  const text = lines
    .slice(at + 1, end)
    .map((line) => unindent(line, match[1].length))
    .join("\n");
  return [{ kind: "code", label: (match[3] ?? match[5]).trim(), text }, end + 1];
}

function readMath(lines, at) {
  const closer = MATH_CLOSERS.get(lines[at].trim());
  if (!closer) return null;
  const end = findLine(lines, at + 1, (line) => isBlank(line) || line.includes(closer));
  if (lines[end]?.trim() !== closer)
    return [{ kind: "paragraph", text: lines.slice(at, end + 1).join("\n") }, end + 1];
  return [{ kind: "math", text: lines.slice(at + 1, end).join("\n") }, end + 1];
}

function readHeading(lines, at) {
  const match = HEADING.exec(lines[at]);
  return (
    match && [
      { kind: "heading", level: match[1].length, text: match[2].trim().replace(/ #{1,6}$/, "") },
      at + 1,
    ]
  );
}

const readRule = (lines, at) => (RULE.test(lines[at]) ? [{ kind: "rule" }, at + 1] : null);

function readQuote(lines, at, depth) {
  if (depth === MAX_DEPTH || !QUOTE.test(lines[at])) return null;
  const end = findLine(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [{ kind: "quote", blocks: readBlocks(inner, depth + 1) }, end];
}

// Models often indent less than the marker's width, so two spaces are enough to stay in an item.
function readItem(lines, at, depth) {
  const [marker, indent, number] = ITEM.exec(lines[at]);
  const belongs = (line, i) =>
    isBlank(line) ||
    indentOf(line) >= indent.length + 2 ||
    !(isBlank(lines[i - 1]) || endsParagraph(lines, i));
  const end = findLine(lines, at + 1, (line, i) => !belongs(line, i));
  const first = lines[at]
    .slice(marker.length)
    .replace(/^\[ \] /, "☐ ")
    .replace(/^\[x\] /i, "☑ ");
  const rest = lines.slice(at + 1, end).map((line) => unindent(line, marker.length));
  return [{ number: number ? Number(number) : null, blocks: readBlocks([first, ...rest], depth + 1) }, end];
}

function readList(lines, start, depth) {
  const kindAt = (at) => {
    const match = at < lines.length && !RULE.test(lines[at]) && ITEM.exec(lines[at]);
    return match && (match[2] ? "numbered" : "bulleted");
  };
  const kind = kindAt(start);
  if (depth === MAX_DEPTH || !kind) return null;
  const items = [];
  let at = start;
  while (kindAt(at) === kind) {
    const [item, end] = readItem(lines, at, depth);
    items.push(item);
    at = end;
  }
  return [{ kind, items }, at];
}

function readTable(lines, at) {
  if (!startsTable(lines, at)) return null;
  const end = findLine(lines, at + 2, (line) => !line.includes("|"));
  const [head, marks, ...rows] = lines.slice(at, end).map(splitRow);
  const sides = marks.map((mark) =>
    mark.endsWith(":") ? (mark.startsWith(":") ? "center" : "right") : "left",
  );
  return [{ kind: "table", head, sides, rows }, end];
}

function readParagraph(lines, at) {
  const end = findLine(lines, at + 1, (_, i) => endsParagraph(lines, i));
  const text = lines.slice(at, end).join("\n");
  if (!UNDERLINE.test(lines[end] ?? "")) return [{ kind: "paragraph", text }, end];
  return [{ kind: "heading", level: lines[end][0] === "=" ? 1 : 2, text }, end + 1];
}

const READERS = [readCode, readMath, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlock(lines, at, depth) {
  for (const read of READERS) {
    const found = read(lines, at, depth);
    if (found) return found;
  }
}

function readBlocks(lines, depth) {
  const blocks = [];
  const skipBlanks = (at) => findLine(lines, at, (line) => !isBlank(line));
  for (let at = skipBlanks(0); at < lines.length; ) {
    const [block, end] = readBlock(lines, at, depth);
    blocks.push(block);
    at = skipBlanks(end);
  }
  return blocks;
}

export const parseBlocks = (text) => readBlocks(text.split(/\r\n?|\n/), 0);
