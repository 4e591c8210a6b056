"""The strategy for nodes that send gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from flwr_kldselect import protocol
from flwr_kldselect.callers import refuse_central_dp
from flwr_kldselect.checks import Count, check
from flwr_kldselect.log import logger, one_line
from flwr_kldselect.npy import views
from flwr_kldselect.optimisers import noisy, pool, step
from flwr_kldselect.optimisers.arrays import Arrays, Values
from flwr_kldselect.optimisers.descent import Track, commonly_named, descend
from flwr_kldselect.optimisers.keywords import declares_keywords
from flwr_kldselect.optimisers.step_size import Size
from flwr_kldselect.optimisers.strategies import AggregateFn, FedAvgKeywords


@dataclass
class _Memory:
    """All that is carried from round to round.

    A node measures BatchNorm's statistics on the weights that it was sent. So a model that has
    them is returned with those weights, and its step is ``pending`` until it is sent again, with
    ``blank`` statistics, which tell the nodes to measure anew.
    """

    tracks: dict[str, Track] = field(default_factory=dict)
    size: Size | None = None
    usual_norm: float = 0.0
    pending: Arrays = field(default_factory=dict)
    blank: Arrays = field(default_factory=dict)


@declares_keywords(kw_only=True)
class OneStep(FedAvgKeywords):
    """Pool the gradients that ``one_step`` or ``gradient_reply`` send, and take one step.

    The pooled gradient is that of a centralised batch, whoever holds which sample. The step is
    Shampoo's, and sizes itself from the loss, so there is nothing to tune. An outlying gradient is
    scaled down or set aside, and ``discounts`` then has its factor. Private gradients get a
    step of momentum SGD, sized by their noise.

    Parameters
    ----------
    num_rounds : int, optional
        The length of the run, over which the steps shrink. Only a loop of your own needs it.
    fraction_train, fraction_evaluate, min_train_nodes, min_evaluate_nodes, \
min_available_nodes, weighted_by_key, arrayrecord_key, configrecord_key, \
train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        As for ``FedAvg``.

    Examples
    --------
    >>> from flwr_kldselect import KLDSelect
    >>> strategy = KLDSelect(OneStep(), max_clients=10)
    """

    num_rounds: int | None = None

    def __init__(self, **keywords: Any) -> None:
        self.num_rounds = check("num_rounds", keywords.pop("num_rounds", None), Count | None)
        super().__init__(**keywords)
        # What ``start`` was last given, here or in KLDSelect.
        self.started_rounds: int | None = None
        self.discounts: dict[int, float] = {}
        self._memory, self._sent = _Memory(), ArrayRecord()

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *more: Any, **named: Any
    ) -> Result:
        self.started_rounds = num_rounds
        return super().start(grid, initial_arrays, num_rounds, *more, **named)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample as FedAvg does, and ask for gradients."""
        refuse_central_dp()
        if self.length is None:
            raise ValueError("in a loop of your own, give OneStep(num_rounds=...) the run's length")
        if server_round == self.length + 1:
            logger.warning("OneStep: the run goes on past num_rounds, with its last, smallest step")
        if server_round == 1:
            self._memory = _Memory()
        self._sent, self.discounts = _changed(arrays, self._memory.pending), {}
        self._sent.update({name: Array(a) for name, a in self._memory.blank.items()})
        asking = ConfigRecord({**config, protocol.GRADIENT: self.weighted_by_key})
        return super().configure_train(server_round, self._sent, asking, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Step along the pooled gradient."""
        memory, model = self._memory, views(self._sent)
        found = {}
        for reply in replies:
            if reply.has_error():
                cause = one_line(reply.error.reason or "")
                logger.warning("OneStep: node %s failed: %s", reply.metadata.src_node_id, cause)
            else:
                found[reply] = self._contribution(reply, model)
        if not found:
            return None, None
        factors, usual_norm = pool.discounts(list(found.values()), memory.usual_norm)
        factor_of = dict(zip(found, factors.tolist(), strict=True))
        self.discounts = {r.metadata.src_node_id: f for r, f in factor_of.items() if f < 1}
        for node_id in (node_id for node_id, factor in self.discounts.items() if not factor):
            logger.warning("OneStep: node %s is set aside: its gradient is far too large", node_id)
        if not (kept := {reply: node for reply, node in found.items() if factor_of[reply]}):
            return None, None

        # All that can fail comes before the memory moves on.
        aggregate = cast("AggregateFn", self.train_metrics_aggr_fn)  # FedAvg has set its default
        metrics = aggregate([reply.content for reply in kept], self.weighted_by_key)
        measured, buffers = (
            [node.part(part) for node in kept.values()]
            for part in (protocol.STATISTICS, protocol.BUFFERS)
        )
        statistics = pool.medians(measured, commonly_named(measured))
        pool.check_one_reference(measured, statistics)
        replaced = pool.medians(buffers, commonly_named(buffers)) | statistics

        total = sum(node.weight for node in kept.values())
        shares = [(factor_of[reply] * node.weight / total, node) for reply, node in kept.items()]
        changes = self._changes(model, shares, server_round)
        memory.usual_norm, memory.blank = usual_norm, {name: model[name] for name in statistics}
        memory.pending = dict(changes) if statistics else {}
        stepped = _changed(self._sent, {} if statistics else changes)
        stepped.update({name: Array(array) for name, array in replaced.items()})
        return stepped, metrics

    def state_dict(self) -> dict[str, Any]:
        """Return all that is carried from round to round. As in PyTorch, it is no copy."""
        memory = self._memory
        tracks = {n: (t.state.momentum, t.state.factors, t.reach) for n, t in memory.tracks.items()}
        return {**vars(memory), "tracks": tracks, "size": memory.size and tuple(memory.size)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""
        tracks = {
            name: Track(step.State(np.array(momentum), dict(factors)), reach)
            for name, (momentum, factors, reach) in state["tracks"].items()
        }
        size = state["size"] and Size(*state["size"])
        self._memory = _Memory(**{**state, "tracks": tracks, "size": size})

    @property
    def length(self) -> int | None:
        return self.num_rounds or self.started_rounds

    def _changes(
        self, model: Arrays, shares: list[tuple[float, pool.Contribution]], server_round: int
    ) -> dict[str, Values]:
        memory, rounds = self._memory, self.length or 1
        share_left = max(1, rounds + 1 - server_round) / rounds
        exact = [node for _, node in shares if not node.noise]
        if 2 * sum(node.weight for node in exact) < sum(node.weight for _, node in shares):
            return noisy.descend(memory.tracks, model, shares, rounds, share_left)
        gradients = [(share, node.part(protocol.GRADIENT)) for share, node in shares]
        changes, memory.size = descend(
            memory.tracks, memory.size, model, gradients, pool.mean_loss(exact), share_left
        )
        return changes

    def _contribution(self, reply: Message, model: Arrays) -> pool.Contribution:
        records = {name: views(record) for name, record in reply.content.array_records.items()}
        pool.check_fit(model, records)
        metrics: Any = next(iter(reply.content.metric_records.values()))
        loss, noise = metrics.get(protocol.LOSS, 0), metrics.get(protocol.NOISE, 0)
        return pool.Contribution(metrics[self.weighted_by_key], loss, noise, records)


def _changed(model: ArrayRecord, changes: Mapping[str, Values]) -> ArrayRecord:
    """Return a model with the changes added. The other arrays are shared."""
    arrays, result = views(model), ArrayRecord()
    for name, array in model.items():
        result[name] = Array(np.asarray(arrays[name] + changes[name])) if name in changes else array
    return result
