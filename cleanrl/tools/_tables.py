"""Tables as Markdown, CSV or LaTeX. Names stay text in each."""

import csv
import io
import re
from typing import Literal, NamedTuple

type TableFormat = Literal["markdown", "csv", "latex"]
LATEX_SYMBOLS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, it would begin an optional argument, as would *
    "*": "{*}",
    "±": r"$\pm$",
    **{character: "\\" + character for character in "&%$#_{}"},
}


class Statistic(NamedTuple):
    """One cell for a reader, and a column per number in a CSV file."""

    text: str
    numbers: dict[str, float | None]


type Row = dict[str, str | Statistic]


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<>*`\[$~&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    return "".join(LATEX_SYMBOLS.get(character, character) for character in " ".join(text.split()))


def escape_formula(text: str) -> str:
    """A spreadsheet would evaluate a cell that starts with one of these."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_csv(rows: list[Row]) -> str:
    records = []
    for row in rows:
        record: dict[str, object] = {}
        for name, cell in row.items():
            record |= cell.numbers if isinstance(cell, Statistic) else {name.lower(): escape_formula(cell)}
        records.append(record)
    output = io.StringIO()
    writer = csv.DictWriter(output, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return output.getvalue().removesuffix("\n")


def format_rows(rows: list[Row], table_format: TableFormat) -> str:
    if table_format == "csv":
        return format_csv(rows)
    escape = escape_markdown if table_format == "markdown" else escape_latex
    header = [escape(name) for name in rows[0]]
    body = [[escape(cell if isinstance(cell, str) else cell.text) for cell in row.values()] for row in rows]
    if table_format == "markdown":
        return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])
    alignment = "".join("l" if isinstance(cell, str) else "r" for cell in rows[0].values())
    header_line, *lines = (" & ".join(cells) + r" \\" for cells in [header, *body])
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join([begin, r"\hline", header_line, r"\hline", *lines, r"\hline", r"\end{tabular}"])
