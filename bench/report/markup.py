"""Markdown tables. It needs no package."""

Table = list[list[str]]


def markdown_table(rows: Table) -> str:
    """The first row is the heading."""
    rule = ["---"] + ["--:"] * (len(rows[0]) - 1)
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], rule, *rows[1:]])


def print_table(rows: Table) -> None:
    print(markdown_table(rows), flush=True)
