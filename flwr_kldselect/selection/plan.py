"""The result of selection."""

from dataclasses import dataclass, field

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.state import SelectionState

# The order is public: metrics can only hold numbers, so they give the index.
STOP_REASONS = {
    "threshold": "threshold met",
    "max-clients": "the cohort is full",
    "exhausted": "no other client can help",
    "min-keep": "a deeper cut would drop too much data",
    "round-budget": "the round budget is too small",
    "max-participation": "the clients that could help have had their share of the rounds",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """One round's cohort and quotas.

    Attributes
    ----------
    clients : ndarray
        Row numbers of the histograms, in order of joining.
    quotas : ndarray
        Samples to draw of each class, one row for each of ``clients``.
    weights : ndarray
        How much each of ``clients`` is to count. ``select`` gives its share of the quotas.
    kld : float
        The divergence of the pooled quotas from the target under those weights, in nats.
    stop_reason : str
        ``threshold`` if ``kld`` is under it. Otherwise why not: ``max-clients``,
        ``exhausted``, ``min-keep``, ``round-budget`` or ``max-participation``.
    kept : float
        The share of the cohort's samples that the quotas cover.
    target : ndarray
        The class shares that ``kld`` is measured against.
    missing_classes : tuple of int
        Classes that this round has no sample of, though their share of it is a sample or more.
    absent_classes : tuple of int
        Classes that no candidate holds. They are left out of the target.
    state : SelectionState
        The state if every client delivers. Pass it to ``select`` for the next round.
    """

    clients: Ints
    quotas: Ints
    weights: Floats
    kld: float
    stop_reason: str
    kept: float
    target: Floats
    missing_classes: tuple[int, ...]
    absent_classes: tuple[int, ...]
    state: SelectionState = field(repr=False)
