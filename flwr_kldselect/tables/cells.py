"""Reading one cell of a table of counts."""

import re
from decimal import Decimal

from flwr_kldselect.checks import brief
from flwr_kldselect.selection.counts import MAX_COUNT

_NUMBER = re.compile(
    r"[+-]?(\d[\d.,'\u2019 \u00a0\u202f]{0,40}|\.\d{1,40})([eE][+-]?\d{1,3})?", re.ASCII
)
_SPACED = re.compile(r"[1-9]\d{0,2}(['\u2019 \u00a0\u202f]\d{3})+([.,]0{1,2})?")
_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.0+)?")
_DOTS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,0+)?")


def is_number(cell: str) -> bool:
    """Tell whether a cell is meant as a number, be it a valid count or not."""
    return bool(_NUMBER.fullmatch(cell))


def parse_count(cell: str, delimiter: str) -> int:
    """Return the count in a cell, where an empty one is 0, or say what is wrong."""
    if cell.isascii() and cell.isdigit() and len(cell) <= 12:
        return int(cell)
    if not cell:
        return 0
    digits = _without_grouping(cell, delimiter) if is_number(cell) else "?"
    try:
        value = Decimal(digits)
    except ArithmeticError:
        raise ValueError(f"{brief(cell)} is not a count") from None
    if value < 0:
        raise ValueError(f"{brief(cell)} is negative")
    if value > MAX_COUNT:
        raise ValueError(f"{brief(cell)} is above the limit of {MAX_COUNT:,}")
    if value != value.to_integral_value():
        raise ValueError(f"{brief(cell)} is not a whole number. Give counts, not shares")
    return int(value)


def _without_grouping(cell: str, delimiter: str) -> str:
    if not delimiter:  # JSON has one way to write numbers
        return cell
    if _SPACED.fullmatch(cell):
        return re.sub(r"[^\d.]", "", cell.replace(",", "."))
    for pattern, mark in ((_COMMAS, ","), (_DOTS, ".")):
        if pattern.fullmatch(cell):
            # A file that separates its cells by commas has no decimal commas.
            if len(re.findall("[.,]", cell)) == 1 and not mark == delimiter == ",":
                raise ValueError(
                    f"{brief(cell)} may have a decimal mark or a thousands separator. "
                    "Save the counts as plain digits"
                )
            return cell.replace(mark, "").replace(",", ".")
    return cell.replace(",", ".")
