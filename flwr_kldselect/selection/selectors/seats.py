"""Filling the seats one at a time, with whoever adds most to what the round lacks."""

import numpy as np

from flwr_kldselect.selection.counts import Floats
from flwr_kldselect.selection.request import SelectionRequest

# Each class starts with this share of its part of the round, so that no gain is infinite.
_HEAD_START = 0.2
# In a large federation, only a short list is scored.
_LEAST_LIST, _LIST_CELLS = 256, 2**17


def list_length(request: SelectionRequest) -> int:
    """Return how many candidates are worth scoring."""
    return max(min(_LEAST_LIST, _LIST_CELLS // request.width), 2 * request.max_clients)


def seat(request: SelectionRequest, offers: Floats, urgencies: Floats, fixed: int) -> list[int]:
    """Return the places of the first ``fixed`` rows, and of those that join them.

    The next to join is whoever's urgency times its gain in the pool's log size is highest.
    """
    target = request.target.astype(np.float32)
    start = _HEAD_START * request.max_clients * offers.sum(axis=1).mean() * target + 1e-9
    # Each class's gain in an empty pool. A fuller pool discounts it, at one product a seat.
    gains = np.log1p(offers / start) * (urgencies[:, None] * target)
    places = list(range(fixed))
    pooled, is_seated = offers[:fixed].sum(axis=0), np.arange(len(offers)) < fixed
    while len(places) < request.max_clients:
        places.append(int(np.where(is_seated, -1, gains @ (start / (start + pooled))).argmax()))
        is_seated[places[-1]] = True
        pooled += offers[places[-1]]
    return places
