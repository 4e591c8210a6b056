"""The default selector: everybody takes turns, and quotas even out the round."""

from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.cutting import CutSearch, least_klds
from flwr_kldselect.selection.growing_pool import ExactPool, RoughPool
from flwr_kldselect.selection.participation import sparing
from flwr_kldselect.selection.request import Cohort, SelectionRequest
from flwr_kldselect.selection.waiting_line import WaitingLine

# A client is overdue after this many full rotations without a turn.
_OVERDUE_ROTATIONS = 3
# The divergence that a round e times as large is worth.
_VOLUME_WORTH = 0.2
# The divergence that one more rotation of waiting is worth.
_WAIT_WORTH = 0.02
# The divergence that a pick more than the others have had costs, for up to so many picks.
_PICK_COST, _MOST_LEAD = 0.05, 4
# A cut is deep if the cohort keeps less than this share of its data.
_DEEP_CUT = 0.8
# In random rounds. Without a limit, a few huge clients would be called in every round.
_MOST_REFILL = 2
# A repair aims this far under the threshold, since its estimate ignores reserves.
_REPAIR_AIM = 0.8
_MAX_SWAPS = 10
# Seats x clients scored x classes, beyond which the divergence is estimated.
_MOST_EXACT_WORK = 2**21
# Short of the threshold, swaps must gain this share of it to be worth the queue-jumping.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Balanced:
    """Builds a cohort from the longest-waiting clients, then trims it to the threshold."""

    def choose(self, request: SelectionRequest) -> Cohort:
        return sparing(_choose, request)


def _choose(request: SelectionRequest) -> Cohort:
    line = WaitingLine(request)
    seated = _seat_first(request, line)
    trim = CutSearch(request, _fill(request, line, seated, line.front))
    trim = _refill(request, line, seated, trim)
    if not trim.meets_threshold:
        trim = _repair(request, line, trim, len(seated))
    return trim.cohort()


def _seat_first(request: SelectionRequest, line: WaitingLine) -> list[int]:
    """Return the clients whose seat does not depend on the round's balance."""
    seats = request.max_clients
    class_waits = request.state.round - request.state.last_pooled.astype(np.int64)
    class_waits[request.target == 0] = 0
    if class_waits.any():
        # A seat in every other round would give a rare class many times its share.
        may_wait = request.is_own_mix | (request.target < request.target.max())
        class_waits[may_wait & (request.arrears() < 1)] = 0
    # Left-out classes can claim every seat, so clients are then overdue sooner.
    patience = _OVERDUE_ROTATIONS / 2 if class_waits.any() else _OVERDUE_ROTATIONS
    head = line.front[: max(1, seats // 3)]
    seated: list[int] = head[line.rotations(head) >= patience].tolist()

    class_waits[request.rows(seated).any(axis=0)] = 0
    while class_waits.any() and len(seated) < seats:
        label = int(class_waits.argmax())
        holders = line.holders(label)
        if len(holders):  # a client budget may have cut the class from every offer
            offers = request.rows(holders)
            gains = (np.log1p(offers) @ class_waits) * line.eagerness(holders)
            best = int(gains.argmax())
            seated.append(int(holders[best]))
            class_waits[offers[best] > 0] = 0
        class_waits[label] = 0

    if len(seated) < seats and line.front[0] not in seated:
        seated.append(int(line.front[0]))
    return seated


def _fill(request: SelectionRequest, line: WaitingLine, seated: list[int], pool: Ints) -> list[int]:
    """Add, one at a time, the client of ``pool`` that evens the round most."""
    pool = pool[~np.isin(pool, seated)]
    sizes = request.sizes[pool]
    handicaps = -_WAIT_WORTH * line.rotations(pool)
    if request.is_own_mix and len(pool):
        # Large and well-mixed clients would otherwise count for more than their samples.
        picks = request.state.picks[pool].astype(np.float64)
        handicaps += _PICK_COST * np.clip(picks - np.median(picks), -_MOST_LEAD, _MOST_LEAD)
    is_large = request.max_clients * len(pool) * request.width > _MOST_EXACT_WORK
    growing = (RoughPool if is_large else ExactPool)(request, seated, pool)
    clients, total = list(seated), int(request.sizes[seated].sum())
    while len(clients) < request.max_clients:
        costs = growing.divergences() + handicaps
        costs -= _VOLUME_WORTH * np.log(sizes + total)
        best = int(costs.argmin())
        clients.append(int(pool[best]))
        growing.add(best)
        total += int(sizes[best])
        handicaps[best] = np.inf
    return clients


def _refill(
    request: SelectionRequest, line: WaitingLine, seated: list[int], trim: CutSearch
) -> CutSearch:
    """If the cut is deep, call holders of the scarce classes early, from the whole line."""
    is_deep = trim.total < _DEEP_CUT * request.sizes[trim.clients].sum()
    if not is_deep or len(line.whole) == len(line.front):
        return trim
    refilled = CutSearch(request, _fill(request, line, seated, line.whole))
    random_round = request.max_clients * request.sizes.sum() / len(request.candidates)
    return refilled if refilled.total <= _MOST_REFILL * random_round else trim


def _repair(request: SelectionRequest, line: WaitingLine, trim: CutSearch, fixed: int) -> CutSearch:
    """Swap members for clients from further back, in search of the threshold."""
    if fixed == request.max_clients or len(request.candidates) == request.max_clients:
        return trim
    outside = line.widened(request.rows(trim.clients).sum(axis=0))
    outside = outside[~np.isin(outside, trim.clients)]
    best = trim
    # Some swaps must make things worse first, so none is undone and the best is kept.
    for _ in range(min(_MAX_SWAPS, len(outside))):
        members = request.rows(trim.clients)
        pooled = members.sum(axis=0)
        place = _best(request, pooled + request.rows(outside), line.rotations(outside))
        newcomer, outside = int(outside[place]), np.delete(outside, place)
        pooled += request.rows([newcomer])[0]
        movable = np.array(trim.clients[fixed:])
        leaver = movable[_best(request, pooled - members[fixed:], -line.rotations(movable))]
        trim = CutSearch(request, [c for c in trim.clients if c != leaver] + [newcomer])
        if trim.meets_threshold:
            return trim
        if trim.least_kld < best.least_kld - _LEAST_GAIN * request.kld_threshold:
            best = trim
    return best


def _best(request: SelectionRequest, pools: Ints, merits: Floats) -> int:
    """Return the pool that trims best, and among good enough ones the most deserving."""
    klds = least_klds(pools, request.target, request.min_keep)
    costs = np.maximum(klds, _REPAIR_AIM * request.kld_threshold)
    return int((costs - 1e-3 * merits).argmin())
