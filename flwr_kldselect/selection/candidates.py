"""Who may be picked, for how much and towards which target: the request to a selector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints, Table, column_sums, read_only, row_sums
from flwr_kldselect.selection.options import SelectionOptions
from flwr_kldselect.selection.participation import capped_clients, paced_seats
from flwr_kldselect.selection.request import History, SelectionRequest
from flwr_kldselect.selection.state import SelectionState
from flwr_kldselect.selection.weights import Claims


@dataclass(frozen=True, eq=False)
class RoundInputs:
    """What a round is planned from. The planner does not learn the reasons behind it."""

    histograms: Table
    # The most samples that a client may give: one number for all, or one for each.
    limits: Ints | int | None = None
    # Rows that may not be picked. The samples of the busy ones still count for the target.
    barred: Sequence[int] = ()
    busy: Sequence[int] = ()
    history: History | None = None
    # With these, the members count by their data, and not by their quotas.
    claims: Claims | None = None

    def available(self) -> Table:
        if not self.barred:
            return self.histograms
        table = self.histograms.copy()
        table[list(self.barred)] = 0
        return table


class NoCandidatesError(ValueError):
    """No client has anything to give."""


def build_request(
    histograms: Table,
    offers: Table,
    inputs: RoundInputs,
    options: SelectionOptions,
    state: SelectionState,
) -> tuple[SelectionRequest, Floats, Ints]:
    """Return the request, the plan's target, and the clients that ``max_participation`` bars.

    The plan's target keeps the classes that only those clients hold.
    """
    holdings, sizes = _wanted(offers, options)
    if (limits := inputs.limits) is not None:
        limits = np.broadcast_to(limits, sizes.shape)
        sizes = np.minimum(sizes, limits)
        sizes[sizes < options.min_quota] = 0
    if not len(candidates := np.flatnonzero(sizes)):
        raise NoCandidatesError(_why_no_candidates(histograms, options))
    target = whole_target = _target(histograms, holdings, candidates, options)
    seats, capped = options.seats, candidates[:0]
    if inputs.busy:
        sizes[list(inputs.busy)] = 0
        if not len(candidates := np.flatnonzero(sizes)):
            raise NoCandidatesError("every client with data is busy")
        target = target * (_totals(holdings, candidates) > 0)
        target /= target.sum()
    if (share := options.max_participation) is not None:
        seats = min(seats, max(options.min_clients, paced_seats(share, len(candidates), state)))
        capped = capped_clients(share, candidates, state)
        if len(capped) == len(candidates):
            raise NoCandidatesError(
                f"max_participation={share:g} bars every client from round {state.round + 1}"
            )
        sizes[capped] = 0
        candidates = np.flatnonzero(sizes)
        target = _target(histograms, holdings, candidates, options)

    seats = min(seats, len(candidates))
    request = SelectionRequest(
        holdings=read_only(holdings),
        limits=limits,
        sizes=sizes,
        candidates=candidates,
        target=target,
        is_own_mix=options.aim == "federation",
        min_clients=min(options.min_clients, seats),
        max_clients=seats,
        kld_threshold=options.kld_threshold,
        min_keep=options.min_keep,
        min_quota=options.min_quota,
        round_budget=options.round_budget,
        state=state,
        history=inputs.history or History.blank(len(sizes)),
        # Oversampling is a rule for quotas, which the selector must then set itself.
        claims=None if options.oversampler else inputs.claims,
        rng=np.random.default_rng([options.seed, state.round + 1]),
    )
    return request, whole_target, capped


def round_target(inputs: RoundInputs, options: SelectionOptions) -> Floats | None:
    """Return the class shares that a plan on these inputs would aim at, if there is one."""
    histograms = inputs.available()
    offers, sizes = _wanted(histograms, options)
    return _target(histograms, offers, np.flatnonzero(sizes), options) if sizes.any() else None


def _wanted(offers: Table, options: SelectionOptions) -> tuple[Table, Ints]:
    """Return the offers of the target's classes, and their totals, or 0 if too small."""
    weights, width = options.class_weights, offers.shape[1]
    if weights is not None and len(weights) != width:
        raise ValueError(f"target has {len(weights)} weights, but there are {width} classes")
    if weights is not None and not weights.all():
        offers = offers * (weights > 0)
    sizes = row_sums(offers)
    if options.min_quota > 1:
        sizes[sizes < options.min_quota] = 0
    return offers, sizes


def _why_no_candidates(histograms: Table, options: SelectionOptions) -> str:
    if not histograms.any():
        return "the histograms are all zero: no client holds a sample"
    if row_sums(histograms).max() >= options.min_quota and options.class_weights is None:
        return f"no client with data has a client_budget of min_quota={options.min_quota} or more"
    return (
        f"no client holds min_quota={options.min_quota} samples of the target's "
        f"classes; the largest holds {row_sums(histograms).max()} in all"
    )


def _target(
    histograms: Table, offers: Table, candidates: Ints, options: SelectionOptions
) -> Floats:
    if options.aim == "federation":
        weights = _totals(histograms, candidates)
    else:
        # The first few candidates mostly show every class, which saves a full scan.
        is_held = offers[candidates[:256]].any(axis=0)
        if not is_held.all():
            is_held = _totals(offers, candidates) > 0
        weights = np.where(
            is_held, 1 if options.class_weights is None else options.class_weights, 0.0
        )
    shares: Floats = weights / weights.sum()
    return shares


def _totals(table: Table, rows: Ints) -> Floats:
    """Return each class's total in these rows, without a copy of them."""
    if len(rows) == len(table):
        return column_sums(table)
    return column_sums(table, np.bincount(rows, minlength=len(table)).astype(np.float64))
