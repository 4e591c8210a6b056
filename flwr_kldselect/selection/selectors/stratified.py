"""The selector that is fair to samples: each round is a stratified batch of the federation."""

from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints, Table, column_sums, row_sums
from flwr_kldselect.selection.cutting import CutSearch
from flwr_kldselect.selection.divergence import kld
from flwr_kldselect.selection.participation import sparing
from flwr_kldselect.selection.quota_math import cap_rows
from flwr_kldselect.selection.request import Cohort, SelectionRequest
from flwr_kldselect.selection.selectors.most_owed import most_owed
from flwr_kldselect.selection.selectors.seats import list_length, seat
from flwr_kldselect.selection.waiting_line import WaitingLine, largest

# A sample is due until it has been drawn this much more often than its class's average.
_LEAD = 0.5
# What a client offers, and how urgent it is, when nothing of it is due.
_LEAST_OFFER, _LEAST_URGENCY = 0.02, 0.05
# A client that has waited so many rotations may claim one seat in ten, however small it is.
_OVERDUE_ROTATIONS, _SEATS_PER_CLAIM = 4, 10
_SCARCE_SHARE, _SCARCE_CLASSES, _HOLDERS = 0.25, 16, 4
# Limits under this share of the largest offer count as this share.
_LEAST_LIMIT = 1e-3
# The share on top of its part of a round that a class in arrears may have.
_CATCH_UP = 0.25
_MOST_FITS, _FIT_CELLS = 30, 2**19


@dataclass(frozen=True)
class Stratified:
    """Makes the samples of a class count about equally, whoever holds them."""

    def choose(self, request: SelectionRequest) -> Cohort:
        return _choose(request) if request.claims else sparing(_choose, request)


@dataclass(frozen=True, eq=False)
class SecondHolders:
    """Does the same, but first seats nodes that can bring so many samples of each class."""

    wanted: Floats

    def choose(self, request: SelectionRequest) -> Cohort:
        rows, labels = request.rng.permutation(request.candidates), np.flatnonzero(self.wanted > 0)
        offers = np.minimum(request.holdings[np.ix_(rows, labels)], request.sizes[rows, None])
        shares, lacking = offers / self.wanted[labels], np.ones(len(labels))
        eagerness, first = WaitingLine(request).eagerness(rows), list[int]()
        while len(first) < request.max_clients:
            if not (merits := np.minimum(shares, lacking).sum(axis=1) * eagerness).any():
                break
            first.append(best := int(merits.argmax()))
            lacking, eagerness[best] = np.maximum(0, lacking - shares[best]), 0
        return _choose(request, rows[first])


def _choose(request: SelectionRequest, first: Ints | None = None) -> Cohort:
    overdue = _overdue(request) if first is None else first
    if request.claims:
        return most_owed(request, request.claims.table, overdue)
    picked = np.flatnonzero(request.state.picks)
    levels = column_sums(request.state.asked[picked])
    weights = _weights(request)
    levels = levels / np.maximum(column_sums(request.holdings, weights), 1e-9) + _LEAD
    rows = _short_list(request, overdue, weights)

    held = request.holdings[rows].astype(np.float32)
    owed = held if weights is None else held * weights[rows, None].astype(np.float32)
    due: Table = np.clip(owed * levels.astype(np.float32) - request.state.asked[rows], 0, held)
    urgencies = due.sum(axis=1) / owed.sum(axis=1) + _LEAST_URGENCY
    offers = due + _LEAST_OFFER * held
    offers *= np.minimum(1, request.sizes[rows] / offers.sum(axis=1))[:, None]
    places = seat(request, offers, urgencies, len(overdue))

    clients = rows[places]
    quotas = _fit(request, clients, offers[places].astype(np.float64))
    if kld(quotas.sum(axis=0), request.target) < request.kld_threshold:
        return Cohort(clients, quotas)
    return CutSearch(request, clients.tolist(), quotas).cohort()


def _weights(request: SelectionRequest) -> Floats | None:
    """Return how often each client's samples are owed a draw, or None if all equally often.

    Equal draws for all would hand most seats to the clients that can give least.
    """
    if request.limits is None or request.limits.min() >= (most := request.sizes.max()):
        return None
    shares = np.where(request.sizes < request.limits, 1, request.limits / most)
    weights: Floats = np.clip(shares, _LEAST_LIMIT, 1) ** 2
    return weights


def _overdue(request: SelectionRequest) -> Ints:
    rows, seats, state = request.candidates, request.max_clients, request.state
    latest = state.round - _OVERDUE_ROTATIONS * len(rows) / seats
    waiting = rows[state.last_turn[rows] <= latest] if latest >= 0 else rows[:0]
    return waiting[largest(-state.last_turn[waiting].astype(float), -(-seats // _SEATS_PER_CLAIM))]


def _short_list(request: SelectionRequest, overdue: Ints, weights: Floats | None) -> Ints:
    """Return the overdue clients, and then in random order the others that are worth scoring."""
    rows, state = request.candidates, request.state
    length = list_length(request)
    if len(rows) > length:
        # A client's claim to be listed falls with the share of its data that has been drawn.
        picked = np.flatnonzero(state.picks)
        used = np.zeros(len(request.sizes))
        used[picked] = row_sums(state.asked[picked]) / row_sums(request.holdings[picked]).clip(1)
        if weights is not None:
            used[picked] /= weights[picked]
        claims = _LEAD * request.rng.random(len(used)) - used
        listed = rows[largest(claims[rows], length)]
        pooled = column_sums(request.holdings[listed])
        shares = pooled / np.maximum(request.target * pooled.sum(), 1e-100)
        scarce = np.flatnonzero((shares < _SCARCE_SHARE) & (request.target > 0))
        scarce = scarce[np.lexsort((shares[scarce], state.last_pooled[scarce]))][:_SCARCE_CLASSES]
        for label in scarce:
            holders = rows[request.holdings[:, label][rows] > 0]
            count = max(_HOLDERS, round(request.max_clients * request.target[label]))
            listed = np.union1d(listed, holders[largest(claims[holders], count)])
        rows = listed
    return np.concatenate([overdue, request.rng.permutation(rows[~np.isin(rows, overdue)])])


def _fit(request: SelectionRequest, clients: Ints, quotas: Floats) -> Ints:
    """Scale the classes to the target and the members to their limits, by turns."""
    held, limits = request.holdings[clients].astype(np.int64), request.sizes[clients]
    wanted = request.target * limits.sum()
    if request.is_own_mix:
        # A class makes up for the rounds that lacked it. Older arrears are paid off slowly.
        rounds = request.state.round + 1 - request.state.last_pooled.astype(np.int64)
        wanted = np.clip(wanted + request.arrears(), wanted / 2, wanted * (rounds + _CATCH_UP))
    for _ in range(min(_MOST_FITS, max(3, _FIT_CELLS // (len(quotas) * request.width)))):
        quotas *= wanted / np.maximum(quotas.sum(axis=0), 1e-9)
        np.minimum(quotas, held, out=quotas)
        quotas *= np.minimum(1, limits / quotas.sum(axis=1))[:, None]
    # Running sums from a random phase round each row without favouring a class.
    phases = request.rng.random((len(clients), 1))
    running = np.minimum((quotas.cumsum(axis=1) + phases).astype(np.int64), limits[:, None])
    whole: Ints = np.minimum(np.diff(running, axis=1, prepend=0), held)
    lacking = request.turn_sizes(clients) - whole.sum(axis=1)
    if len(short := np.flatnonzero(lacking > 0)):
        whole[short] += cap_rows(held[short] - whole[short], lacking[short])
    return whole
