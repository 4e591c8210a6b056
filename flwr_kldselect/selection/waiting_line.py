"""Who has waited longest, found without sorting the whole federation."""

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.request import SelectionRequest

# Short lists keep the cost of a greedy step independent of the federation's size.
_FRONT_PER_SEAT = 4
_LEAST_FRONT = 64
_FRONT_CELLS = 2**17
_WIDE = 256
_HOLDERS = 16
_SCARCE_CLASSES = 16


class WaitingLine:
    """The candidates by falling wait, ties in random order.

    ``whole`` has all, and ``front`` the longer-waiting half. In a large federation they have
    the first few hundred, and a few times the cohort.
    """

    def __init__(self, request: SelectionRequest) -> None:
        self._request = request
        rows, seats = request.candidates, request.max_clients
        self._rounds_per_rotation = len(rows) / seats
        length = min(len(rows) // 2, max(_LEAST_FRONT, _FRONT_PER_SEAT * seats))
        length = max(min(length, _FRONT_CELLS // request.width), 2 * seats)
        priorities = request.rng.random(len(rows))
        priorities -= request.state.last_turn[rows]
        self.whole = rows[largest(priorities, max(length, _WIDE))]
        self.front = self.whole[:length]

    def rotations(self, clients: Ints) -> Floats:
        """Return how long clients have waited, in units of an even rotation."""
        state = self._request.state
        waits = state.round - state.last_turn[clients].astype(np.int64)
        return waits / self._rounds_per_rotation

    def eagerness(self, clients: Ints) -> Floats:
        """Return a factor that favours those who have waited, and is never zero."""
        return 0.1 + self.rotations(clients)

    def holders(self, label: int) -> Ints:
        """Return a few candidates that hold much of a class and have waited long."""
        request = self._request
        rows = np.flatnonzero(request.holdings[:, label])
        rows = rows[request.sizes[rows] > 0]
        offers = request.of_class(label, rows)
        rows, merits = rows[offers > 0], np.log1p(offers[offers > 0], dtype=np.float64)
        return rows[largest(merits * self.eagerness(rows), _HOLDERS)]

    def widened(self, pooled: Ints) -> Ints:
        """Return a longer list, with holders of the classes that ``pooled`` lacks."""
        if len(self.whole) == len(self._request.candidates):
            return self.whole
        target = self._request.target
        short = np.flatnonzero(pooled < 0.5 * pooled.sum() * target)
        scarcest = short[largest(-pooled[short] / target[short], _SCARCE_CLASSES)]
        return np.unique(np.concatenate([self.whole, *(self.holders(int(c)) for c in scarcest)]))


def largest(values: Floats, count: int) -> Ints:
    """Return the places of the ``count`` largest values, largest first, ties in order."""
    if len(values) <= count:
        return np.argsort(-values, kind="stable")
    # Not argpartition: which of several ties it keeps depends on the processor.
    cutoff = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > cutoff)
    tied = np.flatnonzero(values == cutoff)[: count - len(above)]
    return np.concatenate([above[np.argsort(-values[above], kind="stable")], tied])


def drawn_by_weight(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return the places of up to ``count`` draws without replacement, in order of drawing."""
    keys = np.log(np.maximum(weights, 1e-300)) + rng.gumbel(size=len(weights))
    return largest(keys, count) if count else np.zeros(0, np.int64)
