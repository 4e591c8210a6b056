"""The server's side of every experiment, on every engine."""

import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from flwr_kldselect import KLDSelect
from flwr_kldselect.flower.grids import GridProxy
from flwr_kldselect.report.records import Line
from flwr_kldselect.selection.counts import Floats, Ints, widen
from flwr_kldselect.selection.divergence import kld
from flwr_kldselect.sim.client_app import DROPOUT, TRUTH_RECORD
from flwr_kldselect.sim.data import load_data
from flwr_kldselect.sim.experiment import Experiment
from flwr_kldselect.sim.models import build_model
from flwr_kldselect.sim.splits import split_histograms
from flwr_kldselect.sim.strategies import build_strategy
from flwr_kldselect.sim.training import evaluate

_REGISTRATION_TIME = 60.0


def run_server(
    grid: Grid,
    experiment: Experiment,
    on_round: Callable[[Line], None],
    checkpoint: Path | None = None,
) -> Result:
    """Run the experiment, and pass each round's line of the record to ``on_round``."""
    data, model = load_data(experiment), build_model(experiment)
    is_held = split_histograms(experiment).any(axis=0)
    strategy, observer = build_strategy(experiment), _Observer(grid)
    _await_nodes(grid, experiment.num_clients)
    began = time.monotonic()

    def finish_round(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        nonlocal began
        if server_round == 0:
            return None
        counts = observer.take_counts()
        line = {"round": server_round, **_describe(counts, is_held / is_held.sum())}
        if isinstance(strategy, KLDSelect) and (plan := strategy.plans.get(server_round)):
            line["planned-kld"] = round(plan.kld, 5)
            # The strategy would go on without that update, which the record would hide.
            if len(plan.replied) < len(counts):
                raise RuntimeError(f"training diverged in round {server_round}: lower the rates")
        metrics = None
        if experiment.is_evaluated(server_round):
            model.load_state_dict(arrays.to_torch_state_dict())
            accuracy, by_class = evaluate(model, data)
            line.update(
                {"accuracy": round(accuracy, 5), "class-accuracy": by_class.round(4).tolist()}
            )
            metrics = MetricRecord({"accuracy": accuracy})
        on_round({**line, "seconds": round(time.monotonic() - began, 2)})
        began = time.monotonic()
        return metrics

    arrays = ArrayRecord(model.state_dict())
    if isinstance(strategy, KLDSelect):
        return strategy.start(
            observer, arrays, experiment.rounds, evaluate_fn=finish_round, checkpoint=checkpoint
        )
    random.seed(experiment.seed)  # Flower's strategies sample with the global generator
    return strategy.start(observer, arrays, experiment.rounds, evaluate_fn=finish_round)


def _await_nodes(grid: Grid, expected: int) -> None:
    deadline = time.monotonic() + _REGISTRATION_TIME
    while (found := len(list(grid.get_node_ids()))) < expected and time.monotonic() < deadline:
        time.sleep(0.1)
    if found != expected:
        raise RuntimeError(
            f"expected num-clients={expected} nodes, but found {found}. Pass "
            f'--federation-config "num-supernodes={expected}" to flwr run'
        )


def _describe(counts: dict[int, Ints], target: Floats) -> Line:
    clients = sorted(counts)
    pooled = sum((widen(counts[c], len(target)) for c in clients), np.zeros(len(target)))
    return {
        "clients": clients,
        "samples": [int(counts[client].sum()) for client in clients],
        "kld": round(kld(pooled, target), 5) if pooled.any() else None,
    }


class _Observer(GridProxy):
    """Notes what the clients really trained on, and ends the run if one has crashed.

    A strategy would go on without it, and the result would look like a method's.
    """

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._counts: dict[int, Ints] = {}

    def take_counts(self) -> dict[int, Ints]:
        counts, self._counts = self._counts, {}
        return counts

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._note(super().pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._note(super().send_and_receive(messages, timeout=timeout))

    def _note(self, received: Iterable[Message]) -> list[Message]:
        replies = list(received)
        for reply in replies:
            if reply.has_content():
                if truth := reply.content.config_records.get(TRUTH_RECORD):
                    self._counts[int(str(truth["partition"]))] = np.array(truth["counts"])
            elif reply.error.reason != DROPOUT:
                raise RuntimeError(f"a client failed: {reply.error.reason}")
        return replies
