"""Algorithm 2 of Seol & Kim (2023), with the rulings of docs/algorithm.md."""

from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Ints
from flwr_kldselect.selection.divergence import kld
from flwr_kldselect.selection.quota_math import cap_rows
from flwr_kldselect.selection.request import Cohort, SelectionRequest

_TIE_BITS = 16
_FIRST_BLOCK = 256
_BLOCK_CELLS = 2**17


@dataclass(frozen=True)
class Paper:
    """The largest client sets a level, and holders of the scarcest class fill it."""

    def choose(self, request: SelectionRequest) -> Cohort:
        queue = _Queue(request)
        clients = [queue.take_largest()]
        quotas = [request.rows(clients)[0]]
        pooled = quotas[0].copy()
        wanted = np.flatnonzero(request.target)
        # With a uniform target, every class has the level max(pooled).
        weights = request.target[wanted] / request.target.max()
        level = np.zeros_like(pooled)
        level[wanted] = np.rint((pooled[wanted] / weights).max() * weights)

        while len(clients) < request.max_clients:
            is_enough = len(clients) >= request.min_clients
            if is_enough and kld(pooled, request.target) < request.kld_threshold:
                break
            room = np.maximum(level - pooled, 0)
            scarcest = int(wanted[np.argmin(pooled[wanted] / weights)])
            client = queue.take_holder(scarcest, room) if room[scarcest] else None
            if client is not None:
                quota = np.minimum(room, request.rows([client])[0])
            elif is_enough:
                break
            else:
                client = queue.take_largest()
                quota = _quota_past_level(request, client, room)
            clients.append(client)
            quotas.append(quota)
            pooled += quota
        return Cohort(clients, np.array(quotas))


def _quota_past_level(request: SelectionRequest, client: int, room: Ints) -> Ints:
    """Give a client that joins only for ``min_clients`` a quota worth averaging."""
    offer = request.rows([client])
    fitting = np.minimum(room, offer)
    least = request.turn_sizes([client])
    extra = cap_rows(offer - fitting, np.maximum(least - fitting.sum(), 0))
    quota: Ints = (fitting + extra)[0]
    return quota


class _Queue:
    """The clients by falling size, walked in passes."""

    def __init__(self, request: SelectionRequest) -> None:
        self._request = request
        self._order = _by_falling_size(request)
        self._is_free = np.ones(len(self._order), dtype=bool)
        self._position = 0
        self._places_by_class: dict[int, Ints] = {}

    def take_largest(self) -> int:
        """Take the largest client that has not joined."""
        return self._take(int(self._is_free.argmax()))

    def take_holder(self, label: int, room: Ints) -> int | None:
        """Take the next client, wrapping round once, that can give ``label``."""
        # A holder is usually close by, which saves a scan of the whole column.
        ahead = np.arange(self._position, min(self._position + _FIRST_BLOCK, len(self._order)))
        place = self._first_fit(ahead[self._request.of_class(label, self._order[ahead]) > 0], room)
        if place is None:
            holders = self._holders(label)
            place = self._first_fit(np.roll(holders, -holders.searchsorted(self._position)), room)
        return None if place is None else self._take(place)

    def _holders(self, label: int) -> Ints:
        places = self._places_by_class.get(label)
        if places is None:
            holds = self._request.offers[:, label] > 0
            places = np.flatnonzero(holds[self._order])
            if len(places) * len(self._request.target) <= len(self._order):
                self._places_by_class[label] = places  # only short lists, to bound memory
        return places

    def _first_fit(self, places: Ints, room: Ints) -> int | None:
        request = self._request
        step = max(1, _BLOCK_CELLS // len(room))
        for start in range(0, len(places), step):
            block = places[start : start + step]
            block = block[self._is_free[block]]
            if request.min_quota > 1:
                totals = np.minimum(request.rows(self._order[block]), room).sum(axis=1)
                block = block[totals >= request.min_quota]
            if len(block):
                return int(block[0])
        return None

    def _take(self, place: int) -> int:
        self._is_free[place] = False
        self._position = place + 1
        return int(self._order[place])


def _by_falling_size(request: SelectionRequest) -> Ints:
    """Order the candidates. Equal sizes keep their order in round 1, and are then shuffled."""
    rows = request.candidates
    keys = request.sizes.max() - request.sizes[rows]
    ties = request.rng.integers(2**_TIE_BITS, size=len(rows), dtype=np.uint16)
    ties *= request.state.round > 0
    row_bits = len(request.sizes).bit_length()
    if int(keys.max()).bit_length() + _TIE_BITS + row_bits > 63:
        return rows[np.lexsort((ties, keys))]
    # One sort of packed keys avoids the cache misses of a shuffle and an argsort.
    for part, bits in ((ties, _TIE_BITS), (rows, row_bits)):
        keys <<= bits
        keys |= part
    keys.sort()
    order: Ints = keys & (2**row_bits - 1)
    return order
