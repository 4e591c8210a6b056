"""The public door to selection: validate, ask the selector, check its answer."""

import numpy as np
from numpy.typing import ArrayLike

from flwr_kldselect.checks import brief, check_choice, check_whole, suggesting_keywords
from flwr_kldselect.selection.counts import (
    Floats,
    Ints,
    Table,
    as_histograms,
    column_sums,
    row_sums,
)
from flwr_kldselect.selection.divergence import kld
from flwr_kldselect.selection.inputs import RoundInputs
from flwr_kldselect.selection.options import SelectionOptions
from flwr_kldselect.selection.oversampling import Oversampling, next_decay, raise_counts
from flwr_kldselect.selection.plan import STOP_REASONS, Plan
from flwr_kldselect.selection.pool_cutter import PoolCutter
from flwr_kldselect.selection.quota_math import cap_rows, cut_to, turn_sizes
from flwr_kldselect.selection.request import Cohort, SelectionRequest, Selector
from flwr_kldselect.selection.state import SelectionState, advance, initial_state


class NoCandidatesError(ValueError):
    """No client has anything to give."""


@suggesting_keywords
def select(
    histograms: ArrayLike,
    max_clients: int = SelectionOptions.max_clients,
    kld_threshold: float = SelectionOptions.kld_threshold,
    selector: str | Selector = SelectionOptions.selector,
    *,
    state: SelectionState | None = None,
    seed: int = SelectionOptions.seed,
    min_clients: int = SelectionOptions.min_clients,
    target: str | ArrayLike = SelectionOptions.target,
    min_keep: float = SelectionOptions.min_keep,
    client_budget: int | ArrayLike | None = None,
    round_budget: int | None = None,
    min_quota: int = SelectionOptions.min_quota,
    oversampling: Oversampling | bool | None = None,
) -> Plan:
    """Choose one round's clients and their per-class sample quotas.

    Parameters
    ----------
    histograms : array_like
        Label counts, one row per client and one column per class. A row of zeros
        is never picked, which is how to mark a client as away.
    max_clients : int (default: 10)
        The most clients in the round, h.
    kld_threshold : float (default: 0.1)
        The divergence from the target that the pooled quotas should stay under, θ.
    selector : str or Selector (default: "balanced")
        ``balanced``, ``stratified``, ``paper``, ``random``, ``fedcbs``, ``fedentopt``, or an object
        with a ``choose`` method.
    state : SelectionState, optional
        The previous plan's ``state``. Without it, this is round 1.
    seed : int (default: 0)
        With the round's number, the only source of randomness.
    min_clients : int (default: 1)
        Go on past the threshold until this many have joined, if there are so many.
    target : str or array_like (default: "uniform")
        ``uniform``, ``federation`` for the candidates' own pooled distribution, or
        one weight per class. A class of weight 0 is never drawn.
    min_keep : float (default: 0.4)
        The least share of its cohort's samples that ``balanced`` keeps, even if it
        then misses the threshold.
    client_budget, round_budget : int, optional
        The most samples for one client, and for the round. Budgets cut the
        commonest classes first, and outrank ``min_keep``. ``client_budget`` may also
        list one for each client. A client whose own is under ``min_quota`` is not picked.
    min_quota : int (default: 1)
        The fewest samples worth asking a client for.
    oversampling : bool or Oversampling, optional
        Turns on the paper's Algorithm 1. Quotas may then exceed holdings.

    Returns
    -------
    Plan

    Raises
    ------
    ValueError
        If a count or a parameter makes no sense. The message names the value.

    References
    ----------
    M. Seol and T. Kim, "Performance Enhancement in Federated Learning by Reducing
    Class Imbalance of Non-IID Data", Sensors 23(3):1152, 2023.

    Examples
    --------
    >>> plan = select([[9, 0], [8, 0], [0, 9]], max_clients=2)
    >>> plan.quotas.sum(axis=0).tolist()
    [9, 9]
    """
    is_listed = np.iterable(client_budget) and not isinstance(client_budget, str)
    options = SelectionOptions.from_arguments(
        {**locals(), "client_budget": None if is_listed else client_budget}
    )
    table = as_histograms(histograms)
    limits = _as_limits(client_budget, len(table)) if is_listed else options.client_budget
    return plan_round(RoundInputs(table, limits), options, state)


def plan_round(
    inputs: RoundInputs, options: SelectionOptions, state: SelectionState | None
) -> Plan:
    """Plan a round on inputs that are known to be valid. Nothing is changed."""
    histograms = inputs.available()
    state = _matching_state(state, histograms.shape)
    offers, decay = histograms, state.decay
    if options.oversampler:
        decay = options.oversampler.decay if decay is None else decay
        offers = raise_counts(offers, decay, state.round + 1)
    request = _request(histograms, offers, inputs.limits, options, state)

    cohort = options.chooser.choose(request)
    clients, quotas = _checked(cohort, request, options.selector_name)
    reason = cohort.stop_reason or "exhausted"
    if cohort.stop_reason is None and len(clients) == options.max_clients:
        reason = "max-clients"
    elif len(clients) == request.max_clients < min(options.max_clients, len(request.candidates)):
        reason = "round-budget"
    if options.round_budget is not None and quotas.sum() > options.round_budget:
        if kld(quotas.sum(axis=0), request.target) < options.kld_threshold:
            reason = "round-budget"
        quotas = _within_budget(request, clients, quotas, options.round_budget)

    held = histograms[clients].astype(np.int64)
    if options.oversampler and decay is not None:
        decay = next_decay(options.oversampler, decay, held, state.round + 1)
    pooled = quotas.sum(axis=0)
    divergence = kld(pooled, request.target)
    turns = turn_sizes(request.sizes[clients], request)
    is_wanted = True if options.class_weights is None else options.class_weights > 0
    return Plan(
        clients=clients,
        quotas=quotas,
        kld=divergence,
        stop_reason="threshold" if divergence < options.kld_threshold else reason,
        kept=float(np.minimum(quotas, held).sum() / held.sum()),
        target=request.target,
        missing_classes=tuple(np.flatnonzero((pooled == 0) & (request.target > 0)).tolist()),
        absent_classes=tuple(np.flatnonzero((request.target == 0) & is_wanted).tolist()),
        state=advance(state, clients, quotas, quotas.sum(axis=1) >= turns, decay),
    )


def round_target(inputs: RoundInputs, options: SelectionOptions) -> Floats | None:
    """Return the class shares that a plan on these inputs would aim at, if there is one."""
    histograms = inputs.available()
    offers, sizes = _wanted(histograms, options)
    return _target(histograms, offers, np.flatnonzero(sizes), options) if sizes.any() else None


def _as_limits(budgets: ArrayLike | None, num_clients: int) -> Ints:
    given = np.asarray(budgets)
    if given.shape != (num_clients,):
        raise ValueError(
            f"client_budget must be one number, or one for each of the {num_clients} clients, "
            f"got shape {given.shape}"
        )
    if given.dtype.kind == "i" and given.min() >= 0:
        return given.astype(np.int64, copy=False)
    return np.array(
        [check_whole(f"client_budget[{k}]", n, 0) for k, n in enumerate(given.tolist())]
    )


def _matching_state(state: object, shape: tuple[int, ...]) -> SelectionState:
    if state is None:
        return initial_state(*shape)
    if not isinstance(state, SelectionState):
        raise ValueError(f"state must be an earlier plan's state, got {brief(state)}")
    if state.asked.shape != shape:
        raise ValueError(
            f"state is for histograms of shape {state.asked.shape}, got {shape}. "
            "Keep a row of zeros for a client that is away"
        )
    return state


def _wanted(offers: Table, options: SelectionOptions) -> tuple[Table, Ints]:
    """Return the offers of the target's classes, and their totals, or 0 if too small."""
    weights = options.class_weights
    if weights is not None and len(weights) != offers.shape[1]:
        raise ValueError(
            f"target has {len(weights)} weights, but there are {offers.shape[1]} classes"
        )
    if weights is not None and not weights.all():
        offers = offers * (weights > 0)
    sizes = row_sums(offers)
    if options.min_quota > 1:
        sizes[sizes < options.min_quota] = 0
    return offers, sizes


def _request(
    histograms: Table,
    offers: Table,
    limits: Ints | int | None,
    options: SelectionOptions,
    state: SelectionState,
) -> SelectionRequest:
    holdings, sizes = _wanted(offers, options)
    is_over = None
    if limits is not None:
        limits = np.broadcast_to(limits, sizes.shape)
        is_over, sizes = sizes > limits, np.minimum(sizes, limits)
        sizes[sizes < options.min_quota] = 0
    candidates = np.flatnonzero(sizes)
    if not len(candidates):
        raise NoCandidatesError(_why_no_candidates(histograms, options))
    target = _target(histograms, holdings, candidates, options)

    def cut_offers() -> Table:
        if is_over is None:
            return _read_only(holdings)
        cut, over = holdings.astype(np.int64), np.flatnonzero(is_over)
        cut[over] = _cut_to_limits(cut[over], target, sizes[over], row_sums(state.asked[over]))
        return _read_only(cut)

    seats = min(options.seats, len(candidates))
    return SelectionRequest(
        offers=cut_offers,
        holdings=_read_only(holdings),
        limits=limits,
        sizes=sizes,
        candidates=candidates,
        target=target,
        min_clients=min(options.min_clients, seats),
        max_clients=seats,
        kld_threshold=options.kld_threshold,
        min_keep=options.min_keep,
        min_quota=options.min_quota,
        round_budget=options.round_budget,
        state=state,
        rng=np.random.default_rng([options.seed, state.round + 1]),
    )


def _read_only(table: Table) -> Table:
    view = table.view()
    view.flags.writeable = False
    return view


def _cut_to_limits(offers: Ints, target: Floats, limits: Ints, asked: Ints) -> Ints:
    """Cut offers towards the target. Odd samples move on with what a client has given."""
    whole = cut_to(offers, target, limits.astype(np.float64)).astype(np.int64)
    return whole + cap_rows(offers - whole, limits - whole.sum(axis=1), asked)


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
    # The first few candidates mostly show every class, which saves a full scan.
    is_held = offers[candidates[:256]].any(axis=0)
    rows = slice(None) if len(candidates) == len(offers) else candidates
    if not is_held.all():
        is_held = column_sums(offers[rows]) > 0
    weights = is_held.astype(np.float64)
    if options.class_weights is not None:
        weights *= options.class_weights
    elif options.target == "federation":
        weights *= column_sums(histograms[rows])
    shares: Floats = weights / weights.sum()
    return shares


def _checked(cohort: object, request: SelectionRequest, name: str) -> tuple[Ints, Ints]:
    """Hold every selector, users' own included, to the contract."""

    def require(holds: object, rule: str, value: object) -> None:
        if not holds:
            raise ValueError(f"selector {name} must return {rule}, got {brief(value)}")

    if not isinstance(cohort, Cohort):
        raise ValueError(f"selector {name} must return a Cohort, got {brief(cohort)}")
    clients = np.asarray(cohort.clients)
    least, most = request.min_clients, request.max_clients
    require(
        clients.ndim == 1 and least <= len(clients) <= most, f"{least} to {most} clients", clients
    )
    require(clients.dtype.kind in "iu", "integer row numbers", clients)
    require(len(set(clients.tolist())) == len(clients), "each client once", clients)
    in_range = clients.min() >= 0 and clients.max() < len(request.sizes)
    require(in_range and request.sizes[clients].all(), "only candidates", clients)
    held = request.holdings[clients].astype(np.int64)
    quotas = request.rows(clients) if cohort.quotas is None else np.asarray(cohort.quotas)
    require(quotas.shape == held.shape, f"quotas of shape {held.shape}", quotas.shape)
    require(quotas.dtype.kind in "iu", "integer quotas", quotas.dtype)
    totals = quotas.sum(axis=1)
    is_within = ((quotas >= 0) & (quotas <= held)).all() and (
        totals <= request.sizes[clients]
    ).all()
    require(is_within, "quotas within the offers", quotas)
    require(
        totals.min() >= request.min_quota, f"quota totals of at least {request.min_quota}", totals
    )
    if cohort.stop_reason is not None:
        check_choice("stop reason", cohort.stop_reason, STOP_REASONS)
    return clients.astype(np.int64), quotas.astype(np.int64)


def _within_budget(request: SelectionRequest, clients: Ints, quotas: Ints, budget: int) -> Ints:
    reserves = np.minimum(turn_sizes(request.sizes[clients], request), quotas.sum(axis=1))
    cutter = PoolCutter(quotas, reserves, request, budget)
    unseen = request.holdings[clients].astype(np.int64) - request.state.asked[clients].astype(
        np.int64
    )
    return cutter.quotas(cutter.deepest, unseen)
