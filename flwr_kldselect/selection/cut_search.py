"""How deep to cut a cohort's commonest classes."""

import math
from functools import cached_property

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.divergence import kld, row_klds
from flwr_kldselect.selection.pool_cutter import PoolCutter
from flwr_kldselect.selection.quota_math import cut_to, turn_sizes
from flwr_kldselect.selection.request import Cohort, SelectionRequest

_GRID = np.linspace(0, 1, 32)
_REFINEMENTS = 3
# When the threshold is out of reach, data is cut only while that buys balance: the
# cut stops within this share of the threshold from the best that it could do.
_SLACK = 0.1
# Members' reserves keep some data, whatever min_keep allows.
_LEAST_KEEP = 0.05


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
        turns = turn_sizes(request.sizes[clients], request)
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
        """Return the cohort with its quotas."""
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
