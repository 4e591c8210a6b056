"""The interface between ``select`` and a selector."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast, runtime_checkable

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints, Table
from flwr_kldselect.selection.state import SelectionState


class _Deferred:
    """A field that may be given as a function, which runs if the field is ever read."""

    def __get__(self, request: object, owner: type | None = None) -> Table:
        if request is None:
            raise AttributeError  # which tells dataclass that there is no default
        if callable(value := vars(request)["offers"]):
            value = vars(request)["offers"] = value()
        return cast("Table", value)

    def __set__(self, request: object, value: Table | Callable[[], Table]) -> None:
        vars(request)["offers"] = value


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectionRequest:
    """One round's question to a selector, already validated.

    Attributes
    ----------
    offers : ndarray
        What each client may give of each class, after oversampling and the client
        budget. It has the dtype of the caller's table: read it through ``rows``.
    sizes : ndarray
        Each client's total offer, or 0 for a client that may not be picked.
    candidates : ndarray
        The rows whose size is above 0, in rising order.
    target : ndarray
        The wanted class shares. They sum to 1, and are 0 for classes that no candidate holds.
    min_clients, max_clients : int
        Bounds on the cohort. Neither exceeds the number of candidates.
    kld_threshold, min_keep, min_quota, round_budget
        As passed to ``select``, which enforces the round budget afterwards.
    state : SelectionState
        The memory of earlier rounds.
    rng : numpy.random.Generator
        Derived from the seed and the round. Use no other source of randomness.
    holdings : ndarray
        ``offers`` before the client budget. A quota may take any of these samples,
        up to the client's size.
    limits : ndarray or None
        Each client's budget, if there are any.
    """

    # Cutting a million clients to their budgets takes longer than a whole plan.
    offers: _Deferred = _Deferred()
    sizes: Ints
    candidates: Ints
    target: Floats
    min_clients: int
    max_clients: int
    kld_threshold: float
    min_keep: float
    min_quota: int
    round_budget: int | None
    state: SelectionState
    rng: np.random.Generator
    holdings: Table = field(default=cast("Table", None))
    limits: Ints | None = None

    def __post_init__(self) -> None:
        if self.holdings is None:
            object.__setattr__(self, "holdings", self.offers)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "offers": self.offers}

    def rows(self, clients: Ints | list[int]) -> Ints:
        """Return these clients' offers as int64, one row each."""
        return self.offers[clients].astype(np.int64, copy=False)


@dataclass(frozen=True, eq=False)
class Cohort:
    """A selector's answer.

    Attributes
    ----------
    clients : ndarray or list of int
        Row numbers, in order of joining.
    quotas : ndarray or None
        One row for each client. None means all that they offer.
    stop_reason : str or None
        Why the threshold was missed. None leaves it to ``select``.
    """

    clients: Ints | list[int]
    quotas: Ints | None = None
    stop_reason: str | None = None


@runtime_checkable
class Selector(Protocol):
    """Anything with this method can be passed as ``selector``."""

    def choose(self, request: SelectionRequest) -> Cohort:
        """Return the round's cohort."""
