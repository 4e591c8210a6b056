"""How a selector treats a federation over many rounds, before any training."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from flwr_kldselect.selection.candidates import RoundInputs
from flwr_kldselect.selection.counts import Table, row_sums
from flwr_kldselect.selection.divergence import kld, missing_classes
from flwr_kldselect.selection.options import SelectionOptions
from flwr_kldselect.selection.plan import Plan
from flwr_kldselect.selection.planner import plan_round
from flwr_kldselect.selection.quota_math import drawn_counts
from flwr_kldselect.selection.state import initial_state

# Smaller clients are left out of the longest wait.
_LEAST_SIZE = 10
# In the place of each plan's state, which is as large as the federation.
_NO_STATE = initial_state(0, 0)


@dataclass(frozen=True, eq=False)
class Outlook:
    rounds: list[Plan]
    reached: list[float]
    longest_wait: int

    def figures(self) -> dict[str, float]:
        rounds = self.rounds
        return {
            "mean_kld": float(np.mean([r.kld for r in rounds])),
            "threshold_met": float(np.mean([r.stop_reason == "threshold" for r in rounds])),
            "mean_clients": float(np.mean([len(r.clients) for r in rounds])),
            "mean_samples": float(np.mean([r.quotas.sum() for r in rounds])),
            "data_reached": self.reached[-1],
            "longest_wait": self.longest_wait,
        }


def plans_for(histograms: Table, options: SelectionOptions) -> Iterator[Plan]:
    state = None
    while True:
        yield (plan := plan_round(RoundInputs(histograms, options.client_budget), options, state))
        state = plan.state


def look_ahead(
    histograms: Table,
    options: SelectionOptions,
    num_rounds: int,
    most_misses: float = math.inf,
    given: Iterator[Plan] | None = None,
) -> Outlook:
    """Plan ``num_rounds`` rounds, or until more than ``most_misses`` have missed the threshold.

    Plans that are ``given`` were made on other counts or options, and are judged by these.
    """
    plans = _as_drawn(histograms, given, options) if given else plans_for(histograms, options)
    sizes = row_sums(histograms)
    counted = np.flatnonzero(sizes >= min(_LEAST_SIZE, sizes.max()))
    unseen, total = histograms.astype(np.int64), int(sizes.sum())
    rounds, reached, seen, longest_wait, misses = [], [], 0, 0, 0
    for plan in itertools.islice(plans, num_rounds):
        fresh = np.minimum(plan.quotas, unseen[plan.clients])
        unseen[plan.clients] -= fresh
        seen += int(fresh.sum())
        reached.append(seen / total)
        wait = plan.state.round - int(plan.state.last_turn[counted].min())
        longest_wait = max(longest_wait, wait)
        rounds.append(replace(plan, state=_NO_STATE))
        misses += plan.stop_reason != "threshold"
        if misses > most_misses:
            break
    return Outlook(rounds, reached, longest_wait)


def _as_drawn(counts: Table, plans: Iterator[Plan], options: SelectionOptions) -> Iterator[Plan]:
    target = next(plans_for(counts, replace(options, selector="random", target=options.aim))).target
    for plan in plans:
        held = counts[plan.clients].astype(np.int64)
        drawn = np.array(list(map(drawn_counts, plan.quotas, held)))
        pooled = drawn.sum(axis=0) * (target > 0)
        # A round without one wanted sample counts as the most uneven that there can be.
        divergence = kld(pooled, target) if pooled.any() else -math.log(target[target > 0].min())
        reason = "max-clients" if len(drawn) == options.max_clients else "exhausted"
        yield replace(
            plan,
            quotas=drawn,
            kld=divergence,
            stop_reason="threshold" if divergence < options.kld_threshold else reason,
            kept=float(np.minimum(drawn, held).sum() / max(held.sum(), 1)),
            missing_classes=missing_classes(pooled, target),
        )
