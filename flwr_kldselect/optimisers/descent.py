"""A round of ``OneStep``: from the nodes' gradients to what is added to the model."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flwr_kldselect.optimisers import step
from flwr_kldselect.optimisers.arrays import Arrays, Values, add_multiple, to_matrix
from flwr_kldselect.optimisers.shampoo import SHAMPOO, WEIGHT_DECAY
from flwr_kldselect.optimisers.step_size import Size, next_reach, rate_for

# Matrices with a row for each output or word: all of PyTorch's, and any embedding.
_BY_ROW = re.compile("weight$|(?i:embed)")
# Decay takes back at most this share of a step's length, so weights may be as large as they need.
_MOST_DECAY = 0.5
_MOMENTUM = 0.85


class Track(NamedTuple):
    """What is remembered of one array."""

    state: step.State
    reach: float = 1.0


class _Direction(NamedTuple):
    step: Values
    is_touched: Values
    decay: float
    slope: float


def commonly_named(records: Sequence[Arrays]) -> list[str]:
    """Return the names that most records have. An odd node cannot add or withhold one."""
    votes = Counter(name for record in records for name in record)
    return sorted(name for name, count in votes.items() if 2 * count > len(records))


def descend(
    tracks: dict[str, Track],
    size: Size | None,
    model: Arrays,
    gradients: Sequence[tuple[float, Arrays]],
    loss: float,
    share_left: float,
) -> tuple[dict[str, Values], Size]:
    """Return what to add to each trained array, and the new size. ``tracks`` moves on in place.

    Each gradient comes with its share. ``share_left`` is that of the run, by which the rate falls.
    """
    trained = {name: _real(model[name]) for name in commonly_named([g for _, g in gradients])}
    longest, directions = SHAMPOO.longest_block(trained), {}
    for name, weights in trained.items():
        downhill = pooled(name, weights, gradients)
        if downhill.any():
            track = tracks.get(name) or Track(step.init(weights))
            directions[name], tracks[name] = _direction(name, weights, downhill, track, longest)
    rate, size = rate_for(size, loss, sum(one.slope for one in directions.values()))
    for name in directions:  # what the cap has cut must not build up
        tracks[name] = tracks[name]._replace(reach=max(1, tracks[name].reach * rate / size.top))
    return {
        name: _displacement(model[name], direction, rate * share_left)
        for name, direction in directions.items()
    }, size


def _direction(
    name: str, weights: Values, downhill: Values, track: Track, longest_block: int
) -> tuple[_Direction, Track]:
    earlier = track.state.momentum
    norms = float(np.linalg.norm(downhill) * np.linalg.norm(earlier)) or math.inf
    reach = next_reach(track.reach, float(np.vdot(downhill, earlier)) / norms)
    downhill = to_matrix(downhill)
    rows, columns = (np.asarray(downhill.any(axis=axis)) for axis in (1, 0))
    is_touched = np.outer(rows, columns)
    moved = downhill.copy()
    state = step.direction(SHAMPOO, track.state, moved, is_touched, _MOMENTUM, longest_block)
    moved *= reach if reach > track.reach else 1
    if weights.ndim == 2 and _BY_ROW.search(name):
        # Or the many rows of an embedding would share the step of its few columns.
        moved *= math.sqrt(max(1, rows.sum() / columns.sum()))
    decay, slope = _decay(to_matrix(weights), moved, rows), float(np.vdot(downhill, moved))
    return _Direction(moved, is_touched, decay, slope), Track(state, reach)


def pooled(name: str, weights: Values, gradients: Sequence[tuple[float, Arrays]]) -> Values:
    """Return the way downhill for one array."""
    total = np.zeros(weights.shape, np.promote_types(weights.dtype, np.float32))
    for share, gradient in gradients:
        if name in gradient:
            add_multiple(total, -share, _real(gradient[name]).astype(total.dtype, copy=False))
    return total


def _decay(weights: Values, moved: Values, rows: Values) -> float:
    squares = np.einsum("ij,ij->i", weights, weights, dtype=moved.dtype)
    norm = math.sqrt(squares[rows].sum())
    most = _MOST_DECAY * float(np.linalg.norm(moved))
    return WEIGHT_DECAY if WEIGHT_DECAY * norm <= most else most / norm


def _displacement(weights: Values, direction: _Direction, rate: float) -> Values:
    moved, is_touched, decay, _ = direction
    moved = step.displacement(_real(weights), moved, is_touched, rate, decay)
    return moved[..., 0] + 1j * moved[..., 1] if weights.dtype.kind == "c" else moved


def _real(values: Values) -> Values:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
