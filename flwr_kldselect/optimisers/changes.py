"""What the nodes changed in an array, apart from their rounding and their weight decay."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flwr_kldselect.optimisers.arrays import Values, pieces

# A node may round once in each of some hundred steps.
_ROUNDINGS = 128
# Fewer weights may shrink alike by chance.
_FEWEST_DECAYED = 16


class Precision(NamedTuple):
    """A format's rounding, and the spacing of its numbers as a share of their size."""

    rounded: Callable[[Values], Values]
    spacing: float


def _to_bfloat16(values: Values) -> Values:
    # NumPy lacks the type. It is float32's upper half, with ties to even.
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)).view(np.float32)


def _to(dtype: type) -> Precision:
    def rounded(values: Values) -> Values:
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)

    return Precision(rounded, float(np.finfo(dtype).eps))


NARROW = (Precision(_to_bfloat16, 2.0**-7), _to(np.float16))
_SINGLE, _DOUBLE = _to(np.float32), _to(np.float64)


def precision_of(values: Values) -> Precision:
    """Return the narrowest format that holds all the values."""
    flat = values.ravel("K")
    if values.dtype == np.float16:
        return NARROW[1]
    # The first few values settle it for most arrays.
    parts = [flat[:64], *(flat[piece] for piece in pieces(flat))]
    for precision in NARROW if values.dtype == np.float32 else (*NARROW, _SINGLE):
        if all((precision.rounded(part) == part).all() for part in parts):
            return precision
    return _SINGLE if values.dtype == np.float32 else _DOUBLE


def _changes(sent: Values, update: Values, is_stepped: bool) -> Iterator[tuple[slice, Values]]:
    """Yield a node's change, flat and in pieces, so that it needs little memory."""
    # A node with narrower floats started from the rounded weights. Only a step magnifies that.
    rounded = precision_of(update).rounded if is_stepped else None
    dtype = np.promote_types(sent.dtype, np.float32)
    sent, update = sent.reshape(-1), update.reshape(-1)
    for piece in pieces(sent):
        start, end = sent[piece], update[piece]
        with np.errstate(all="ignore"):
            if end.dtype.kind == "f":
                start = rounded(start) if rounded else start.astype(end.dtype, copy=False)
            change = np.subtract(end, start, dtype=dtype)
        if not np.isfinite(change).all():
            change[end == start] = 0  # a mask's -inf
        yield piece, change


def change_norm(sent: Values, update: Values, is_stepped: bool = False) -> float:
    """Return the norm of a node's change. It is not finite if the values are absurd."""
    with np.errstate(all="ignore"):
        squares = (float(np.vdot(own, own)) for _, own in _changes(sent, update, is_stepped))
        return math.sqrt(sum(squares))


def mean_change(
    sent: Values, updates: Sequence[Values], shares: Sequence[float], is_stepped: bool
) -> Values:
    """Return the weighted sum of the nodes' changes.

    The mean of the arrays themselves would have rounding errors, which a step blows up.
    """
    total = np.zeros(sent.size, np.promote_types(sent.dtype, np.float32))
    for update, share in zip(updates, shares, strict=True):
        for piece, own in _changes(sent, update, is_stepped):
            own *= share
            total[piece] += own
    return total.reshape(sent.shape)


def trained(weights: Values, change: Values, spacing: float, noise: float) -> Values:
    """Tell which entries of a matrix lie in both a row and a column that the nodes trained.

    ``spacing`` is that of the nodes' floats, and ``noise`` the largest change that is none.
    """
    is_moved = (change > noise) | (change < -noise)
    for piece in pieces(change) if noise else ():
        # A secure sum hides in which floats the nodes hold the model.
        for rounded, _ in NARROW:
            with np.errstate(invalid="ignore"):
                is_rounding = abs(rounded(weights[piece]) - weights[piece] - change[piece]) <= noise
            is_moved[piece] &= ~is_rounding
    for lines, own, moved in ((weights, change, is_moved), (weights.T, change.T, is_moved.T)):
        moved[_only_decayed(lines, own, moved, spacing, noise)] = False
    return np.outer(is_moved.any(axis=1), is_moved.any(axis=0))


def _only_decayed(
    weights: Values, change: Values, is_moved: Values, spacing: float, noise: float
) -> Values:
    """Return the rows that only shrank, by one factor that they have in common."""
    slack = spacing + _ROUNDINGS * min(spacing, float(np.finfo(np.float32).eps))
    rows, bounds = [], []
    with np.errstate(all="ignore"):
        # Most trained rows have a weight that grew among their first few.
        grew = change[:, :16] * np.sign(weights[:, :16]) > noise
        found = np.flatnonzero(is_moved.any(axis=1) & ~grew.any(axis=1))
        for piece in pieces(np.broadcast_to(0, (len(found), weights.shape[1]))):
            start, own = weights[found[piece]].astype(change.dtype), change[found[piece]]
            # For each weight, the least and the most share that it may have lost. 0 / 0 is any.
            lost, error = -own / start, noise / abs(start)
            if spacing == NARROW[1].spacing:  # below 2**-14, float16's spacing stays the same
                error += 2.0**-24 / abs(start)
            least = np.fmax.reduce(0.99 * lost - error, axis=1) - slack
            most = np.fmin.reduce(1.01 * lost + error, axis=1) + slack
            has_grown = np.where(start == 0, abs(own), own * np.sign(start)) > noise
            is_even = (least <= most) & (least < 0.5) & ~has_grown.any(axis=1)
            rows.append(found[piece][is_even])
            bounds.append(np.stack([least, most])[:, is_even])
    if not sum(map(len, rows)):
        return np.empty(0, int)
    least, most = np.concatenate(bounds, axis=1)
    share = np.median(least + most) / 2
    decayed: Values = np.concatenate(rows)[(least <= share) & (share <= most)]
    is_evident = len(decayed) * weights.shape[1] >= min(_FEWEST_DECAYED, max(3, weights.size))
    return decayed if is_evident else decayed[:0]
