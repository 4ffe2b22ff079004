"""Markdown for the benchmarks. Like the scripts that only format results, it needs no package."""

import re

Table = list[list[str]]

MARKED_TABLE = re.compile(r"(<!-- table: (\S+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def markdown_table(rows: Table) -> str:
    """The first row is the heading."""
    rule = ["---"] + ["--:"] * (len(rows[0]) - 1)
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], rule, *rows[1:]])


def table_rows(text: str) -> Table:
    """Of a text that holds one table of markdown_table's, without the heading."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")][2:]


def marked_texts(page: str) -> dict[str, str]:
    """What stands between each pair of markers, as fill_tables takes it."""
    texts = {match[2]: match[3].strip("\n") for match in MARKED_TABLE.finditer(page)}
    return {name: text and f"{text}\n" for name, text in texts.items()}


def fill_tables(page: str, texts: dict[str, str]) -> str:
    """Puts each text between `<!-- table: NAME -->` and `<!-- end -->`. The names must be the page's."""
    found = list(MARKED_TABLE.finditer(page))
    if len(found) != page.count("<!-- table:"):
        raise ValueError("a `<!-- table: NAME -->` line has no `<!-- end -->` of its own")
    if odd := {match[2] for match in found} ^ texts.keys():
        raise ValueError(f"these tables are unknown or have no marker: {', '.join(sorted(odd))}")
    # Without the blank lines, a marker would be read as a row.
    padded = {name: f"\n{text}\n" if text else "" for name, text in texts.items()}
    return MARKED_TABLE.sub(lambda match: match[1] + padded[match[2]] + match[4], page)
