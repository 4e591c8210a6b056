"""Reading a table of label counts, as people save them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flwr_kldselect.checks import brief
from flwr_kldselect.files import read_text
from flwr_kldselect.protocol import MAX_CLASSES
from flwr_kldselect.selection.counts import Ints, Mask
from flwr_kldselect.tables.cells import parse_count
from flwr_kldselect.tables.layout import name_columns, split_header
from flwr_kldselect.tables.sheet import MAX_CELLS, Row, Sheet, parse_delimited, parse_json

MAX_BYTES = 200_000_000
MAX_CLIENTS = 1_500_000
_TOTAL = re.compile(
    r"((grand|row|column|class|client|sub)[ _-]?)?(totals?|sums?|all|overall|gesamt|summe)"
    r"([ _-](samples|count|clients|classes|sites))?( ?\(.*\))?:?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"mean|average|avg|median|std", re.IGNORECASE)
_HEADING = re.compile(r"clients?|((client|partition|node)[ _-]?)?ids?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class CountTable:
    """Label counts with their names, and notes on what was left out."""

    clients: list[str]
    classes: list[str]
    counts: Ints
    notes: list[str]


def read_table(
    path: Path,
    *,
    has_header: bool | None = None,
    has_names: bool | None = None,
    transpose: bool = False,
) -> CountTable:
    """Return the table in a CSV, TSV or JSON file, or an error with line and cause."""
    try:
        sheet = _read_sheet(path)
        header, body = split_header(sheet, has_header)
        if has_names is None:
            has_names = True if transpose and header else sheet.has_names
        table = _as_table(sheet, header, body, name_columns(header, body, has_names))
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None
    if transpose:
        return CountTable(table.classes, table.clients, table.counts.T.copy(), table.notes)
    return table


def _read_sheet(path: Path) -> Sheet:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES // 10**6} MB")
    text = read_text(path)
    if sum(map(text.count, ",;\t|")) > MAX_CELLS:
        raise ValueError(f"the table has more than the limit of {MAX_CELLS:,} cells")
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*(\[\s*[\[{]|\{\s*")', text)
    if not is_json and text.count("\n") > MAX_CLIENTS:
        raise ValueError(f"the file has more than the limit of {MAX_CLIENTS:,} lines")
    sheet = parse_json(text) if is_json else parse_delimited(text)
    if not any(any(row.cells) for row in sheet.rows):
        raise ValueError("the table is empty")
    if max(len(row.cells) for row in sheet.rows) > MAX_CLASSES + 1:
        raise ValueError(f"the table has more than the limit of {MAX_CLASSES:,} classes")
    return sheet


def _as_table(sheet: Sheet, header: Row | None, body: list[Row], skipped: list[int]) -> CountTable:
    columns = [c for c in range(len(body[0].cells)) if c not in skipped]
    if header:  # a column with nothing in it, not even a name, is a gap
        columns = [c for c in columns if header.cells[c] or any(row.cells[c] for row in body)]
    if len(columns) < 2:
        raise ValueError(
            f"{body[0].where}: expected counts of at least 2 classes, found {len(columns)}. "
            "Each class needs a cell or a key of its own"
        )
    classes = [header.cells[c] if header else str(n) for n, c in enumerate(columns)]
    clients = [row.cells[skipped[-1]] if skipped else str(n) for n, row in enumerate(body)]
    counts = np.empty((len(body), len(columns)), dtype=np.int64)
    for number, row in enumerate(body):
        values: list[int] = []
        try:
            values.extend(parse_count(row.cells[c], sheet.delimiter) for c in columns)
        except ValueError as error:
            raise ValueError(f"{row.where}, class {brief(classes[len(values)])}: {error}") from None
        counts[number] = values

    notes = [f"Left out column {c + 1}, which holds no counts." for c in skipped[:-1]]
    top = (header or body[0]).where
    rows = _real_lines(counts, clients, [row.where for row in body], "client", notes)
    kept = _real_lines(
        counts[rows].T, classes, [f"{top}, column {c + 1}" for c in columns], "class", notes
    )
    return CountTable(
        [clients[r] for r in np.flatnonzero(rows)],
        [classes[c] for c in np.flatnonzero(kept)],
        counts[np.ix_(rows, kept)],
        notes,
    )


def _real_lines(
    counts: Ints, names: list[str], places: list[str], kind: str, notes: list[str]
) -> Mask:
    """Return which rows are real ones, not totals. Refuse repeats and doubtful cases."""
    is_real = np.array([bool(name) and not _TOTAL.fullmatch(name) for name in names])
    sums = counts[is_real].sum(axis=0)
    for line in np.flatnonzero(~is_real).tolist():
        if (counts[line] == sums).all():
            notes.append(f"Left out the totals in {places[line]}.")
        elif names[line] == "ALL":  # also a leukaemia
            is_real[line] = True
        elif names[line]:
            raise ValueError(
                f"{places[line]}: {brief(names[line])} looks like a total, but is not the "
                f"sum of the others. Remove it, or rename it if it is a {kind}"
            )
        else:
            raise ValueError(f"{places[line]}: the {kind} has no name")

    seen: dict[str, int] = {}
    real = np.flatnonzero(is_real).tolist()
    for line in real:
        if _HEADING.fullmatch(names[line]):
            raise ValueError(
                f"{places[line]}: {brief(names[line])} looks like a heading, not a {kind}. "
                "Each row, or each JSON entry, must be one client"
            )
        if seen.setdefault(names[line], line) != line:
            raise ValueError(
                f"{places[line]}: the {kind} {brief(names[line])} is a duplicate of the "
                f"one in {places[seen[names[line]]]}"
            )
    ends = real[-1:] if names[0] == "0" else real[:1] + real[-1:]
    for line in ends if len(real) > 2 else []:
        is_sum = np.count_nonzero(sums) > 1 and (2 * counts[line] == sums).all()
        if is_sum or _STATISTIC.fullmatch(names[line]):
            raise ValueError(
                f"{places[line]}: {brief(names[line])} looks like a total or a summary of "
                f"the others. Remove it, or if it is a {kind}, move it between two others"
            )
    return is_real
