"""Cutting a cohort's offers down to quotas, the commonest classes first."""

import math
from bisect import bisect_left
from functools import cached_property

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.divergence import kld, row_klds
from flwr_kldselect.selection.quota_math import cap_rows, cut_to
from flwr_kldselect.selection.request import Cohort, SelectionRequest

_GRID = np.linspace(0, 1, 32)
_REFINEMENTS = 3
# When the threshold is out of reach, data is cut only while that buys balance: the
# cut stops within this share of the threshold from the best that it could do.
_SLACK = 0.1
# Members' reserves keep some data, whatever min_keep allows.
_LEAST_KEEP = 0.05
# Its multiples spread evenly over [0, 1).
_GOLDEN = 0.6180339887


class CutSearch:
    """A cohort, and the lowest divergence that ``min_keep`` lets it reach."""

    def __init__(
        self, request: SelectionRequest, clients: list[int], offers: Ints | None = None
    ) -> None:
        self.clients = clients
        self._request = request
        self._offers = request.rows(clients) if offers is None else offers
        floor = math.ceil(request.min_keep * self._offers.sum())
        floor = min(floor, request.round_budget or floor)
        turns = request.turn_sizes(clients)
        self._cutter = PoolCutter(self._offers, turns, request, floor)
        # The divergence falls as the cut deepens, until the reserves start to dominate.
        self._levels = self._cutter.top_level**_GRID
        self._klds = row_klds(self._cutter.pooled(self._levels), request.target)
        self.least_kld = float(self._klds.min())
        self.meets_threshold = self.least_kld < request.kld_threshold

    @property
    def total(self) -> int:
        """Return the samples that the cut leaves."""
        return int(self._pooled.sum())

    def cohort(self) -> Cohort:
        is_floored = not self.meets_threshold and self._only_min_keep_prevents()
        asked = self._request.state.asked[self.clients].astype(np.int64)
        quotas = self._cutter.quotas(self._pooled, self._offers - asked)
        return Cohort(self.clients, quotas, "min-keep" if is_floored else None)

    @cached_property
    def _pooled(self) -> Ints:
        """Return the pooled counts at the shallowest cut that is good enough."""
        goal = self._request.kld_threshold
        if not self.meets_threshold:
            goal = self.least_kld + _SLACK * goal + 1e-9
        levels, klds = self._levels, self._klds
        for _ in range(_REFINEMENTS):
            best = _last_under(klds, goal)
            if best == len(levels) - 1 or levels[best + 1] - levels[best] < 1:
                break
            levels = levels[best] + (levels[best + 1] - levels[best]) * _GRID
            klds = row_klds(self._cutter.pooled(levels), self._request.target)
        pooled: Ints = self._cutter.pooled(levels[[_last_under(klds, goal)]])[0].astype(np.int64)
        return pooled

    def _only_min_keep_prevents(self) -> bool:
        """Tell whether the cohort has the classes, but too few samples of some."""
        target = self._request.target
        is_held = self._offers.any(axis=0)
        return kld(target * is_held, target) < self._request.kld_threshold


def least_klds(pools: Ints, target: Floats, min_keep: float) -> Floats:
    """Estimate, for each row, the divergence left after cutting it to ``min_keep``."""
    totals = max(min_keep, _LEAST_KEEP) * pools.sum(axis=1)
    return row_klds(cut_to(pools, target, totals), target)


def _last_under(klds: Floats, goal: float) -> int:
    # The margin covers rounding between this estimate and the reported divergence.
    under = np.flatnonzero(klds < goal - 1e-12)
    return int(under[-1] if len(under) else klds.argmin())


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
        high = bisect_left(corners, total, 1, len(corners) - 1, key=lambda c: self._exact(c).sum())
        start, end = self._exact(corners[high - 1]), self._exact(corners[high])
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


def within_budget(request: SelectionRequest, clients: Ints, quotas: Ints, budget: int) -> Ints:
    reserves = np.minimum(request.turn_sizes(clients), quotas.sum(axis=1))
    cutter = PoolCutter(quotas, reserves, request, budget)
    asked = request.state.asked[clients].astype(np.int64)
    return cutter.quotas(cutter.deepest, request.holdings[clients].astype(np.int64) - asked)
