"""Seating by claims, which is what ``stratified`` does where members count by their data."""

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints, Mask
from flwr_kldselect.selection.request import Cohort, SelectionRequest
from flwr_kldselect.selection.selectors.seats import list_length, seat
from flwr_kldselect.selection.waiting_line import largest

# A client brings a class if that is this share of its claim, which a usual quota then shows.
_VISIBLE_SHARE = 1 / 128


def most_owed(request: SelectionRequest, claims: Floats, first: Ints) -> Cohort:
    """Seat ``first``, and then those who are owed most of what the round lacks.

    A rare class is owed little, so up to half of the seats go to holders of classes that would
    otherwise be missing. Its gradient is then in every round, and its weight stays small.
    """
    rows = request.rng.permutation(request.candidates)
    totals = claims.sum(axis=1)
    listed = rows[largest(totals[rows], list_length(request))]
    fixed = first
    room = min(request.max_clients // 2, request.max_clients - len(first))
    while True:
        scored = np.concatenate([fixed, listed[~np.isin(listed, fixed)]])
        cohort = scored[seat(request, claims[scored], np.ones(len(scored)), len(fixed))]
        is_lacking = (request.target > 0) & ~_brings(claims[cohort], totals[cohort]).any(axis=0)
        holders = rows[_holders(claims[np.ix_(rows, is_lacking)], totals[rows], room)]
        if not len(holders):
            return Cohort(cohort)
        fixed = np.concatenate([fixed, holders])
        room -= len(holders)


def _brings(claims: Floats, totals: Floats) -> Mask:
    return claims > _VISIBLE_SHARE * totals[:, None]


def _holders(claims: Floats, totals: Floats, most: int) -> list[int]:
    """Return the places of a few rows that bring these classes, those that are owed most."""
    merits = claims * _brings(claims, totals) / claims.sum(axis=0).clip(1e-300)
    places: list[int] = []
    while len(places) < most and merits.any():
        best = int(merits.sum(axis=1).argmax())
        places.append(best)
        merits = merits[:, merits[best] == 0]
    return places
