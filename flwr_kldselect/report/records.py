"""A run's record: JSON lines, a header and then one line for each round."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_kldselect.files import atomic_write, read_text

# A run's result is the mean of so many rounds, which are therefore all evaluated.
FINAL_ROUNDS = 5
_KIND = "flwr-kldselect run"
_FORMAT = 1
_HEADER_KEYS = ("split", "method", "place", "config", "data", "histograms")
_ROUND_KEYS = ("round", "clients", "samples", "kld")

Line = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """What a run has written so far."""

    header: Line
    rounds: list[Line]

    @property
    def is_finished(self) -> bool:
        return bool(len(self.rounds) >= self.header["config"]["rounds"])


def new_record(**header: object) -> Record:
    """Return a record with this header and no rounds."""
    return Record({"kind": _KIND, "format": _FORMAT, **header}, [])


def write_record(path: Path, record: Record) -> None:
    """Replace the file with this record."""
    with atomic_write(path) as file:
        file.write("".join(map(_encode, [record.header, *record.rounds])).encode())
    path.chmod(0o644)


def append_round(path: Path, line: Line) -> None:
    """Add a round to the file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_encode(line))


def read_record(path: Path) -> Record:
    """Return the record in a file. A last line that a kill cut short is left out."""
    texts = read_text(path).split("\n")
    lines: list[Line] = []
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                lines.append(_checked(json.loads(text), len(lines)))
        except ValueError as error:
            if not (lines and number == len(texts) and isinstance(error, json.JSONDecodeError)):
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise ValueError(f"{path} is empty")
    return Record(lines[0], lines[1:])


def _checked(line: object, position: int) -> Line:
    if not isinstance(line, dict) or (position == 0 and line.get("kind") != _KIND):
        raise ValueError("this is not the record of a run")
    if position == 0 and line.get("format") != _FORMAT:
        raise ValueError(
            f"it has format {line.get('format')!r}, and this release reads format "
            f"{_FORMAT}: upgrade flwr-kldselect"
        )
    for key in _ROUND_KEYS if position else _HEADER_KEYS:
        if key not in line:
            raise ValueError(f"the key {key!r} is missing")
    if position and line["round"] != position:
        raise ValueError(f"expected round {position}, found round {line['round']}")
    return line


def _encode(line: Line) -> str:
    return json.dumps(line, separators=(",", ":")) + "\n"
