"""Turning CSV, TSV and JSON into rows of text cells."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from flwr_kldselect.checks import brief
from flwr_kldselect.tables.cells import is_number

MAX_CELLS = 20_000_000
_DELIMITERS = ("\t", ";", ",", "|")
_SAMPLE_ROWS = 200
_JSON_FORMS = (
    "JSON must be a list of clients or an object keyed by client, where each client "
    "is a list of counts or an object keyed by class"
)


class Row(NamedTuple):
    """A row's cells, and how an error refers to it."""

    where: str
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """Rows, and what the format itself says about a header and a column of names."""

    rows: list[Row]
    delimiter: str = ""
    has_header: bool | None = None
    has_names: bool | None = None


def parse_delimited(text: str) -> Sheet:
    """Return the rows that are neither blank nor comments."""
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's own note
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        sample = text[:1_000_000]
        delimiter = max(_DELIMITERS, key=lambda d: _fit(sample, d))
        if _fit(sample, " ") > (1, 0) and not _fit(sample, delimiter)[0]:
            delimiter = " "
    reader = _reader(text, delimiter, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and not _is_comment(stripped):
                rows.append(Row(f"line {line}", stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}. Check the quotes") from None
    return Sheet(rows, delimiter)


def _is_comment(cells: list[str]) -> bool:
    """Tell "# note" from a client called "#1"."""
    return cells[0].startswith("#") and (not any(cells[1:]) or bool(re.match(r"# \D", cells[0])))


def _reader(text: str, delimiter: str, *, strict: bool) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """Return how many rows this delimiter cuts to one width, and that width."""
    try:
        rows = list(itertools.islice(_reader(sample, delimiter, strict=False), _SAMPLE_ROWS))
    except csv.Error:
        return 0, 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def parse_json(text: str) -> Sheet:
    """Return a JSON table's rows."""
    try:
        document = json.loads(
            text,
            object_pairs_hook=_without_repeats,
            parse_float=str,
            parse_int=str,
            parse_constant=str,
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: this is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(_JSON_FORMS) from None
    names = classes = None
    if isinstance(document, dict):
        for key, names_key, classes_key in (
            ("histograms", "clients", "classes"),
            ("counts", "clients", "classes"),
            ("data", "index", "columns"),  # pandas, orient="split"
            ("clients", "", "classes"),
        ):
            body = document.get(key)
            if isinstance(body, dict | list) and isinstance(
                next(iter(_values(body)), None), dict | list
            ):
                names, classes, document = document.get(names_key), document.get(classes_key), body
                break
    if isinstance(document, dict):
        names, document = list(document), list(document.values())
    if not isinstance(document, list) or not all(
        isinstance(x, list | None) for x in (names, classes)
    ):
        raise ValueError(_JSON_FORMS)
    return _json_sheet(document, names, classes)


def _json_sheet(clients: list[Any], names: list[Any] | None, classes: list[Any] | None) -> Sheet:
    are_records = all(isinstance(client, dict) for client in clients)
    if are_records:
        classes = list(
            dict.fromkeys([*map(_text, classes or []), *(k for c in clients for k in c)])
        )
        if all(key.isdecimal() for key in classes):
            classes.sort(key=lambda key: (len(key), key))
        if len(classes) * len(clients) > MAX_CELLS:
            raise ValueError(f"the table has more than the limit of {MAX_CELLS:,} cells")
        clients = [[client.get(key) for key in classes] for client in clients]
    if not all(isinstance(client, list) for client in clients):
        raise ValueError(_JSON_FORMS)
    if names is not None and len(names) != len(clients):
        raise ValueError(f"there are {len(names)} client names for {len(clients)} rows of counts")
    rows = [Row(f"entry {n + 1}", [_text(cell) for cell in c]) for n, c in enumerate(clients)]
    if names is not None:
        rows = [
            Row(f"client {brief(_text(n))}", [_text(n), *r.cells])
            for n, r in zip(names, rows, strict=True)
        ]
    if classes is not None:
        rows.insert(
            0, Row("the classes", [*([] if names is None else ["client"]), *map(_text, classes)])
        )
    # Only a list may hold its names among the counts, and then they are text or labelled.
    is_bare = classes is None and all(
        isinstance(c, list) and all(map(_is_count_like, c)) for c in clients
    )
    return Sheet(
        rows,
        has_header=True if classes is not None else False if is_bare or names is not None else None,
        has_names=True if names is not None else False if is_bare else None,
    )


def _is_count_like(value: object) -> bool:
    return value is None or (isinstance(value, str) and is_number(value))


def _values(body: dict[str, Any] | list[Any]) -> Any:
    return body.values() if isinstance(body, dict) else body


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} appears twice in one object")
    return mapping
