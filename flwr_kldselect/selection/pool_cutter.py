"""Cutting a cohort's offers down to quotas."""

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.quota_math import cap_rows, cut_to
from flwr_kldselect.selection.request import SelectionRequest

# Its multiples spread evenly over [0, 1).
_GOLDEN = 0.6180339887


class PoolCutter:
    """Lowers a cohort's commonest classes, leaving each member a reserve.

    At a given *level*, class ``c`` pools ``level * target[c]`` samples: fewer if the
    cohort has fewer, more if the reserves alone exceed that. ``deepest`` is the
    evenest pool of ``least_total`` samples, and no level pools less.
    """

    def __init__(
        self, offers: Ints, reserve_sizes: Ints, request: SelectionRequest, least_total: int
    ) -> None:
        self._offers = offers
        self._target = target = request.target
        self._last_pooled = request.state.last_pooled
        self._most = offers.sum(axis=0)
        # A reserve comes first from the member's share of the deepest cut, where it
        # costs no balance. Running sums round shares of under one sample fairly.
        deepest = cut_to(self._most[None], target, np.array([float(least_total)]))[0]
        phases = _GOLDEN * (np.arange(len(target)) + request.state.round) % 1
        running = np.cumsum(offers, axis=0) * (deepest / np.maximum(self._most, 1)) + phases
        shares = np.minimum(np.diff(running.astype(np.int64), axis=0, prepend=0), offers)
        free = cap_rows(shares, reserve_sizes)
        self._reserves = free + cap_rows(offers - free, reserve_sizes - free.sum(axis=1))
        self._least = self._reserves.sum(axis=0)
        self.top_level = float((self._most / np.maximum(target, 1e-100)).max()) + 1
        self.deepest = self._pooled_for(least_total)

    def pooled(self, levels: Floats) -> Floats:
        """Return the pooled counts at each of ``levels``, one row each."""
        wanted = np.floor(levels[:, None] * self._target)
        pools: Floats = np.minimum(np.maximum(wanted, self.deepest), self._most)
        return pools

    def _pooled_for(self, total: int) -> Ints:
        """Return the evenest pooled counts that sum to ``total``, reserves allowing."""
        total = min(max(total, int(self._least.sum())), int(self._most.sum()))
        held = self._most > 0
        # The total is piecewise linear in the level, with corners where a class
        # leaves its reserve or runs out.
        corners = np.sort(
            np.concatenate([self._least[held], self._most[held]]) / np.tile(self._target[held], 2)
        )
        low, high = 0, len(corners) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if self._exact(corners[middle]).sum() < total:
                low = middle
            else:
                high = middle
        start, end = self._exact(corners[low]), self._exact(corners[high])
        span = end.sum() - start.sum()
        exact = start + (end - start) * ((total - start.sum()) / span if span else 0)
        pooled: Ints = np.clip(exact.astype(np.int64), self._least, self._most)
        rises = np.lexsort((self._last_pooled, np.where(pooled < self._most, pooled - exact, 1)))
        pooled[rises[: total - pooled.sum()]] += 1
        return pooled

    def quotas(self, pooled: Ints, unseen: Ints) -> Ints:
        """Share ``pooled`` out among the members, samples never asked for first."""
        quotas = self._reserves
        for limit in (np.clip(unseen, quotas, self._offers), self._offers):
            wanted = pooled - quotas.sum(axis=0)
            quotas = quotas + cap_rows((limit - quotas).T, wanted).T
        return quotas

    def _exact(self, level: float) -> Floats:
        exact: Floats = np.minimum(np.maximum(level * self._target, self._least), self._most)
        return exact
