"""Weights by data: how much a member counts, apart from how many samples it draws.

Each round, every node is owed its share of the data under the target, class by class. A member is
paid what it is owed, as the weight of its gradient. So whatever limits its quota or its turns
changes the noise of a run, and not the problem that the run solves.
"""

from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints, Table, column_sums
from flwr_kldselect.selection.quota_math import rounded_rows

# A member that has been paid in advance still counts for this part of its share.
_LEAST_CLAIM = 0.1
# The most by which a class is paid faster or slower than it is owed, to even out one round.
_MOST_CORRECTION = 3.0
_CORRECTIONS = 3
# The fewest samples for a member of little weight, whose rare class they may have to show.
_SMALL_QUOTA = 32


@dataclass(frozen=True, eq=False)
class Claims:
    """What each client may be paid for each class in one round, and the mix to aim at.

    ``mix`` is that of all that is owed, and so is the target, but for classes in arrears.
    """

    table: Floats
    mix: Floats
    shares: Floats  # each client's share of the data
    owed: Floats  # as ``table``, but negative where a client has been paid in advance


def data_shares(histograms: Table, target: Floats) -> Floats:
    """Return each client's part of each class's share of the target."""
    return np.asarray(histograms * (target / column_sums(histograms).clip(1)))


def claims_of(owed: Floats, shares: Floats) -> Claims:
    """Return the claims of clients with these shares. Where there is no share, nothing is owed."""
    own_shares, class_shares = shares.sum(axis=1), shares.sum(axis=0)
    table = _LEAST_CLAIM * shares
    np.maximum(table, owed, out=table)
    # One class's advance is set against another's arrears, or a client would be paid twice.
    totals = np.maximum(owed.sum(axis=1), _LEAST_CLAIM * own_shares)
    table *= (totals / table.sum(axis=1).clip(1e-300))[:, None]
    mix = np.maximum(owed.sum(axis=0), _LEAST_CLAIM * class_shares)
    return Claims(table, mix / mix.sum(), own_shares, owed)


def quotas_for(
    claims: Claims,
    clients: Ints,
    limits: Ints,
    budget: int | None,
    least: int,
    rng: np.random.Generator,
) -> tuple[Ints, Floats]:
    """Return the members' quotas and weights. A quota has the mix in which its client is paid.

    Where that takes more of a class than the client holds, its sampler repeats samples.
    """
    owed = claims.table[clients]
    paid = owed * _corrections(owed.sum(axis=0), claims.mix)
    weights = paid.sum(axis=1)
    sizes = limits if budget is None else _shared_out(budget, weights, least, limits)
    return rounded_rows(paid, sizes, rng), weights * (owed.sum() / weights.sum())


def toward_mix(weights: Floats, quotas: Ints, mix: Floats) -> Floats:
    """Return weights of the same total, under which these quotas come nearer to the mix."""
    mixes = quotas / quotas.sum(axis=1, keepdims=True)
    factors = np.ones(len(weights))
    for _ in range(_CORRECTIONS):
        factors *= mixes @ _corrections((factors * weights) @ mixes, mix)
        factors = factors.clip(1 / _MOST_CORRECTION, _MOST_CORRECTION)
    return np.asarray(factors * weights * (weights.sum() / (factors @ weights)))


def weighted_cells(weights: Floats, quotas: Ints) -> Floats:
    """Return each member's weight, split over the classes as its quota is."""
    return np.asarray(quotas * (weights / quotas.sum(axis=1).clip(1))[:, None])


def _corrections(pooled: Floats, mix: Floats) -> Floats:
    """Return a factor for each class, towards the mix of the classes that the pool has."""
    wanted = mix * (pooled > 0)
    wanted = wanted * (pooled.sum() / max(wanted.sum(), 1e-300))
    return np.asarray((wanted / pooled.clip(1e-300)).clip(1 / _MOST_CORRECTION, _MOST_CORRECTION))


def _shared_out(budget: int, weights: Floats, least: int, limits: Ints) -> Ints:
    """Share a budget in proportion to the weights, as far as each member's bounds allow."""
    if limits.sum() <= budget:
        return limits
    floors = np.minimum(limits, max(least, min(_SMALL_QUOTA, budget // len(limits))))
    # The total rises piecewise linearly with the samples for each unit of weight.
    corners = np.concatenate([floors / weights, limits / weights])
    order = np.argsort(corners)
    corners, slopes = corners[order], np.concatenate([weights, -weights])[order].cumsum()
    totals = floors.sum() + np.r_[0, np.cumsum(slopes[:-1].clip(0) * np.diff(corners))]
    exact = np.clip(np.interp(budget, totals, corners) * weights, floors, limits)
    sizes: Ints = np.floor(exact + 1e-9).astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: budget - sizes.sum()]] += 1
    return sizes
