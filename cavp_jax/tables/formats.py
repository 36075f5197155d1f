"""A table as Markdown, LaTeX or CSV. Text stays text in each."""

import collections
import csv
import io
import logging
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tabulate import tabulate

SIGNIFICANT = "†"  # After a score. CSV leaves it out, so that its cells stay numbers.
# The papers' abbreviations.
_METRICS = {f"Bleu_{n}": f"B@{n}" for n in range(1, 5)}
_METRICS |= {"METEOR": "M", "ROUGE_L": "R", "CIDEr": "C", "SPICE": "S"}
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: "{" + c + "}" for c in "[]*"}  # After a line's \\, these would be its options.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        SIGNIFICANT: r"$^\dagger$",
    }
)


class Sheet(NamedTuple):
    """A table's text, ready to be written in any format."""

    title: str
    cells: list[list[str]]  # The header first.
    notes: list[str]
    data: str = ""  # The folder of the data that its runs were trained on.
    # In a table of scores, each row's name as LaTeX, to stand for its Model and Source columns.
    latex: Sequence[str] = ()

    @property
    def full_title(self) -> str:
        return f"{self.title}, on {self.data}" if self.data else self.title


def markdown(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\|*<>`&]|\](?=\()|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    header, *rows = ([escape(cell) for cell in row] for row in sheet.cells)
    table = tabulate(rows, header, "github", disable_numparse=True)
    return "\n\n".join([escape(sheet.full_title), table, *map(escape, sheet.notes)]) + "\n"


def latex(sheets: Iterable[Sheet]) -> str:
    """Returns a booktabs table for each sheet, labelled by its title."""
    tables = []
    titles = collections.Counter[str]()
    for sheet in sheets:
        label = "-".join(re.findall(r"[a-z0-9]+", sheet.title.lower()))
        titles[label] += 1
        if titles[label] > 1:
            label += f"-{titles[label]}"
        tables.append(_latex_table(sheet, label))
    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(tables)


def _latex_table(sheet: Sheet, label: str) -> str:
    header, *rows = sheet.cells
    cells = [[*map(escape_latex, row)] for row in rows]
    if sheet.latex:
        header = [header[0], *header[2:]]
        cells = [[name, *row[2:]] for name, row in zip(sheet.latex, cells, strict=True) if name]
    for column, name in enumerate(header):
        for index in _best(name, [row[column] for row in cells]):
            cells[index][column] = rf"\textbf{{{cells[index][column]}}}"
    alignment = "".join("l" if name in ("Model", "Metric", "Field") else "r" for name in header)
    is_wide = len(header) > 10
    environment = "table*" if is_wide else "table"
    stop = "" if re.search(r"[.?!…。？！][\"'”’)]*\s*$", sheet.title) else "."
    lines = [
        rf"\begin{{{environment}}}  % {' '.join(sheet.full_title.split())}",
        rf"\caption{{{escape_latex(sheet.title)}{stop}}}",
        rf"\label{{tab:{label}}}",
        r"\centering\scriptsize\setlength{\tabcolsep}{2pt}" if is_wide else r"\centering\small",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(_latex_heading, header)) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in cells),
        r"\bottomrule",
        r"\end{tabular}",
        *(
            rf"\par\smallskip{{\footnotesize\raggedright {escape_latex(note)}\par}}"
            for note in sheet.notes
        ),
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Returns LaTeX that prints this text."""
    escaped = " ".join(text.split()).translate(_LATEX)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would make a dash.
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped)


def _latex_heading(name: str) -> str:
    """Returns a column's name as the papers abbreviate it, over any count of references."""
    metric, _, references = name.partition("/")
    if metric not in _METRICS:
        return escape_latex(name)
    return (
        rf"\shortstack{{{_METRICS[metric]}\\{escape_latex(references)}}}"
        if references
        else _METRICS[metric]
    )


def _best(name: str, cells: list[str]) -> list[int]:
    """Returns the rows with the highest mean in a metric's column, if it has several figures."""
    means = {i: re.match(r"\d+(\.\d+)?", cell) for i, cell in enumerate(cells)}
    known = {i: float(found[0]) for i, found in means.items() if found}
    if not (name.partition("/")[0] in _METRICS or name.startswith("Fit")) or len(known) < 2:
        return []
    return [i for i, mean in known.items() if mean == max(known.values())]


def defuse(cell: str) -> str:
    """Puts an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    is_number = re.fullmatch(r"[+-][\d.]*", cell)
    return "'" + cell if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not is_number else cell


def comma_separated(sheet: Sheet) -> str:
    """Returns CSV whose first column is the title."""
    text = io.StringIO()
    header, *rows = sheet.cells
    lines = [["Table", *header], *([sheet.full_title, *row] for row in rows)]
    cells = ([defuse(cell.removesuffix(SIGNIFICANT)) for cell in line] for line in lines)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def formatted(sheets: Iterable[Sheet], kind: str) -> str:
    """Returns the sheets as one file's text. CSV has no place for the notes, so they are logged."""
    if kind == "markdown":
        return "\n".join(map(markdown, sheets))
    if kind == "latex":
        return latex(sheets)
    parts = []
    for sheet in sheets:
        parts.append(comma_separated(sheet))
        for note in sheet.notes:
            if not note.startswith(SIGNIFICANT):
                logging.getLogger(__name__).info(note)
    return "\ufeff" + "\n".join(parts)  # Without a byte-order mark, Excel garbles "±".
