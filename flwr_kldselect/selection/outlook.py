"""How a selector treats a federation over many rounds, before any training."""

from dataclasses import dataclass

import numpy as np

from flwr_kldselect.selection.counts import Ints, Table, row_sums
from flwr_kldselect.selection.inputs import RoundInputs
from flwr_kldselect.selection.options import SelectionOptions
from flwr_kldselect.selection.planner import plan_round

# Smaller clients are left out of the longest wait.
_LEAST_SIZE = 10


@dataclass(frozen=True, eq=False)
class RoundOutline:
    """A plan without its state, which is as large as the federation."""

    clients: Ints
    quotas: Ints
    kld: float
    stop_reason: str
    kept: float
    missing_classes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Outlook:
    """A run of plans, and what it adds up to."""

    rounds: list[RoundOutline]
    absent_classes: tuple[int, ...]
    reached: list[float]
    longest_wait: int

    def figures(self) -> dict[str, float]:
        """Return the figures by which selectors are compared."""
        rounds = self.rounds
        return {
            "mean_kld": float(np.mean([r.kld for r in rounds])),
            "threshold_met": float(np.mean([r.stop_reason == "threshold" for r in rounds])),
            "mean_clients": float(np.mean([len(r.clients) for r in rounds])),
            "mean_samples": float(np.mean([r.quotas.sum() for r in rounds])),
            "data_reached": self.reached[-1],
            "longest_wait": self.longest_wait,
        }


def look_ahead(histograms: Table, options: SelectionOptions, num_rounds: int) -> Outlook:
    """Plan ``num_rounds`` rounds in a row."""
    sizes = row_sums(histograms)
    counted = np.flatnonzero(sizes >= min(_LEAST_SIZE, sizes.max()))
    unseen, total = histograms.astype(np.int64), int(sizes.sum())
    rounds, reached, seen, longest_wait, state = [], [], 0, 0, None
    for _ in range(num_rounds):
        plan = plan_round(RoundInputs(histograms, options.client_budget), options, state)
        state = plan.state
        fresh = np.minimum(plan.quotas, unseen[plan.clients])
        unseen[plan.clients] -= fresh
        seen += int(fresh.sum())
        reached.append(seen / total)
        longest_wait = max(longest_wait, state.round - int(state.last_turn[counted].min()))
        rounds.append(
            RoundOutline(
                plan.clients,
                plan.quotas,
                plan.kld,
                plan.stop_reason,
                plan.kept,
                plan.missing_classes,
            )
        )
    return Outlook(rounds, plan.absent_classes, reached, longest_wait)
