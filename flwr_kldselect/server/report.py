"""What a round planned, and what came of it."""

from dataclasses import dataclass

from flwr_kldselect.log import listing
from flwr_kldselect.selection.counts import Ints
from flwr_kldselect.selection.plan import STOP_REASONS
from flwr_kldselect.server.channel import NodeId


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundReport:
    """One entry of a strategy's ``plans``.

    Attributes
    ----------
    server_round : int
    clients : tuple of str
        The cohort's stable keys, in order of joining.
    node_ids : tuple
        Their node ids in this run.
    quotas, kld, stop_reason, kept, missing_classes, absent_classes
        As in ``Plan``.
    replied : tuple of str
        The keys whose updates were usable. Empty until the round is aggregated.
    realised_kld : float or None
        The divergence of what those clients drew, or None if there were none.
    verified : bool
        False if a client reported another number of samples than its quota, or
        has a noisy histogram, so that ``realised_kld`` is only an estimate.
    """

    server_round: int
    clients: tuple[str, ...]
    node_ids: tuple[NodeId, ...]
    quotas: Ints
    kld: float
    stop_reason: str
    kept: float
    missing_classes: tuple[int, ...]
    absent_classes: tuple[int, ...]
    replied: tuple[str, ...] = ()
    realised_kld: float | None = None
    verified: bool = False


def describe(report: RoundReport) -> str:
    """Return the round's log line."""
    missing = sorted(report.missing_classes + report.absent_classes)
    return (
        f"KLDSelect round {report.server_round}: {len(report.clients)} clients, "
        f"{report.quotas.sum():,} samples ({report.kept:.0%} of their data), "
        f"KL {report.kld:.4f}, classes missing: {listing(missing)}, "
        f"stopped: {report.stop_reason} ({STOP_REASONS[report.stop_reason]})"
    )


def as_metrics(report: RoundReport | None) -> dict[str, int | float]:
    """Return the figures that are added to the round's train metrics."""
    if report is None:
        return {"kldselect-clients": 0, "kldselect-samples": 0, "kldselect-replies": 0}
    metrics: dict[str, int | float] = {
        "kldselect-clients": len(report.clients),
        "kldselect-samples": int(report.quotas.sum()),
        "kldselect-kept": report.kept,
        "kldselect-kld": report.kld,
        "kldselect-missing-classes": len(report.missing_classes + report.absent_classes),
        "kldselect-stop-reason": list(STOP_REASONS).index(report.stop_reason),
        "kldselect-replies": len(report.replied),
        "kldselect-verified": int(report.verified),
    }
    if report.realised_kld is not None:
        metrics["kldselect-realised-kld"] = report.realised_kld
    return metrics
