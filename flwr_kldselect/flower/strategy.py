"""The strategy for Flower's Message API."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from flwr_kldselect import protocol
from flwr_kldselect.checks import brief
from flwr_kldselect.flower import checkpoint as checkpoints
from flwr_kldselect.flower import compatibility, inner
from flwr_kldselect.flower.aggregation import GuardedAggregation
from flwr_kldselect.flower.grid_channel import GridChannel
from flwr_kldselect.flower.grids import GridView
from flwr_kldselect.flower.replies import Expectations, ReplyScreen
from flwr_kldselect.log import logger
from flwr_kldselect.selection.request import Selector
from flwr_kldselect.server.channel import NodeId
from flwr_kldselect.server.coordinator import Coordinator, Update
from flwr_kldselect.server.gathering import FederationError
from flwr_kldselect.server.options import ServerKeywords, ServerOptions
from flwr_kldselect.server.report import RoundReport, as_metrics

# A run that begins with so many rounds without an update is broken, not unlucky.
_MAX_IDLE_START = 10


class KLDSelect(Strategy):
    """Choose each round's nodes, and their per-class quotas, so that labels balance.

    Before round 1 it asks every node for its label histogram. The wrapped strategy
    builds the messages and aggregates the replies; its own train sampling is not used.

    Parameters
    ----------
    strategy : Strategy, optional
        Any strategy of ``flwr.serverapp.strategy``. The default is ``FedAvg()``.
    max_clients, kld_threshold, selector, seed, min_clients, target, min_keep, \
client_budget, round_budget, min_quota, oversampling
        As for ``select``. A round that cannot have ``min_clients`` is skipped.
    num_classes : int, optional
        Without it, the number follows from the histograms.
    min_available_nodes : int (default: 1)
        How many nodes must connect before round 1.
    settle_time : float (default: 2.0)
        Round 1 also waits until no node has arrived for this many seconds.
    wait_timeout, query_timeout : float (default: 600.0 and 300.0)
        The seconds to wait for nodes to connect, and for a node's histogram.
    max_queries : int (default: 100)
        The most nodes to query in each later round. Training does not wait for them.
    refresh_every : int, optional
        Query a node again when its histogram is this many rounds old.
    forget_after : int (default: 100)
        How many rounds a node that has left keeps its history.
    keep_plans : int (default: 1000)
        How many of the latest rounds ``plans`` holds.

    References
    ----------
    M. Seol and T. Kim, "Performance Enhancement in Federated Learning by Reducing
    Class Imbalance of Non-IID Data", Sensors 23(3):1152, 2023.
    """

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        max_clients: int = ServerOptions.max_clients,
        kld_threshold: float = ServerOptions.kld_threshold,
        selector: str | Selector = ServerOptions.selector,
        **options: Unpack[ServerKeywords],
    ) -> None:
        self.strategy = FedAvg() if strategy is None else strategy
        if not isinstance(self.strategy, Strategy):
            raise TypeError(
                "strategy must be an instance from flwr.serverapp.strategy, got "
                f"{brief(strategy)}. For flwr.server.strategy, use flwr_kldselect.legacy"
            )
        self._options = ServerOptions.from_keywords(
            max_clients=max_clients, kld_threshold=kld_threshold, selector=selector, **options
        )
        compatibility.reconcile(self.strategy, self._options)
        self._weight_key: str = inner.setting(self.strategy, "weighted_by_key", "num-examples")
        self._channel, self._coordinator = self._new_run()
        self._train_screen, self._evaluate_screen = ReplyScreen(), ReplyScreen()
        self._guarded = GuardedAggregation(self.strategy)
        self._completed_rounds = 0
        self._just_loaded: Path | None = None

    @property
    def plans(self) -> Mapping[int, RoundReport]:
        """Return the latest rounds' plans and outcomes, by round."""
        return MappingProxyType(self._coordinator.reports)

    @property
    def completed_rounds(self) -> int:
        """Return the last round that was aggregated, here or before a checkpoint."""
        return self._completed_rounds

    def summary(self) -> None:
        """Log the settings, then the wrapped strategy's."""
        logger.info("\t├──> KLDSelect: %s", self._coordinator.describe_settings())
        logger.info("\t├──> It replaces the train sampling of %s:", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Plan the round, and return one message with its own quota for each member."""
        self._channel.grid, self._just_loaded = grid, None
        quotas = self._coordinator.open_round(server_round)
        messages = self._train_messages(server_round, arrays, config, quotas) if quotas else []
        expectations = Expectations(
            self._weight_key,
            model={key: array.data for key, array in arrays.items()},
            must_move=compatibility.clips_updates(self.strategy),
            has_fixed_shapes=compatibility.has_fixed_shapes(self.strategy),
            takes_views=compatibility.only_reads_updates(self.strategy),
            metric_keys=compatibility.needed_metrics(self.strategy),
        )
        self._train_screen.expect(messages, expectations)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate the usable replies, each weighted by at most its quota."""
        passed, causes = self._train_screen.screen(replies)
        updates = {n: Update(reply.weight, reply.histogram) for n, reply in passed.items()}
        weights, report = self._coordinator.close_round(updates, causes)
        for node_id, weight in weights.items():
            passed[node_id].metrics[self._weight_key] = weight
        usable = [passed[node_id].message for node_id in weights]

        aggregate = partial(self.strategy.aggregate_train, server_round, usable)
        arrays, metrics = self._guarded(len(usable), aggregate) or (None, None)
        self._completed_rounds = server_round
        return arrays, MetricRecord({**(metrics or {}), **as_metrics(report)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Let the wrapped strategy sample among the healthy nodes, with no quotas."""
        messages: list[Message] = []
        if not inner.skips_evaluation(self.strategy):
            unfit = self._coordinator.unfit_for_evaluation()
            node_ids = [node_id for node_id in grid.get_node_ids() if node_id not in unfit]
            with inner.evaluating_among(self.strategy, len(node_ids)):
                if node_ids:
                    view = GridView(grid, node_ids)
                    messages += self.strategy.configure_evaluate(
                        server_round, arrays, ConfigRecord(dict(config)), view
                    )
        self._evaluate_screen.expect(messages, Expectations(self._weight_key))
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Aggregate the usable replies."""
        passed, causes = self._evaluate_screen.screen(replies)
        self._coordinator.close_evaluation([*passed, *causes], causes)
        usable = [reply.message for reply in passed.values() if reply.weight]
        return self.strategy.aggregate_evaluate(server_round, usable) if usable else None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
    ) -> Result:
        """Run up to round ``num_rounds``, with the arguments of ``Strategy.start``.

        ``timeout`` also caps the waits of the pre-round. With ``checkpoint``, the run
        is saved to that file after every round, and resumes from it if it exists.
        """
        # Flower's own loop always begins at round 1, so it cannot resume.
        logger.info("Starting KLDSelect strategy for %d rounds:", num_rounds)
        self.summary()
        path = None if checkpoint is None else Path(checkpoint).expanduser()
        source = path if path is not None and path.exists() else self._just_loaded
        self._just_loaded = None
        if source is not None:
            result = self._load(source, initial_arrays)
        else:
            self._channel, self._coordinator = self._new_run()
            self._completed_rounds = 0
            result = Result(arrays=initial_arrays)
            _note(
                result.evaluate_metrics_serverapp, 0, evaluate_fn and evaluate_fn(0, initial_arrays)
            )
        if self._completed_rounds > num_rounds:
            logger.warning("KLDSelect: the checkpoint is already past num_rounds=%d", num_rounds)
        has_trained = self._completed_rounds > 0
        self._coordinator.census.timeout = math.inf if timeout is None else timeout

        def exchange(messages: list[Message]) -> Iterable[Message]:
            return grid.send_and_receive(messages, timeout=timeout) if messages else []

        for number in range(self._completed_rounds + 1, num_rounds + 1):
            logger.info("")
            logger.info("[ROUND %d/%d]", number, num_rounds)
            config = train_config or ConfigRecord()
            replies = exchange(self.configure_train(number, result.arrays, config, grid))
            arrays, metrics = self.aggregate_train(number, replies)
            result.arrays = result.arrays if arrays is None else arrays
            _note(result.train_metrics_clientapp, number, metrics)
            has_trained |= number in self.plans and bool(self.plans[number].replied)
            if not has_trained and number == min(num_rounds, _MAX_IDLE_START):
                cause = self._coordinator.last_failure or "see the warnings above"
                raise FederationError(f"no usable update came up to round {number}: {cause}")

            config = evaluate_config or ConfigRecord()
            replies = exchange(self.configure_evaluate(number, result.arrays, config, grid))
            _note(
                result.evaluate_metrics_clientapp, number, self.aggregate_evaluate(number, replies)
            )
            _note(
                result.evaluate_metrics_serverapp,
                number,
                evaluate_fn and evaluate_fn(number, result.arrays),
            )
            # So that a broken app, once mended, starts over with all its rounds.
            if path is not None and has_trained:
                self._save(path, result)
        return result

    def save_checkpoint(self, path: str | PathLike[str], arrays: ArrayRecord) -> None:
        """Save the strategy's state with the model, between two rounds of your own loop."""
        self._save(Path(path).expanduser(), Result(arrays=arrays))

    def load_checkpoint(self, path: str | PathLike[str]) -> ArrayRecord:
        """Restore the state and return the model, for your own loop to go on with.

        If ``start`` is called instead, it resumes from this file, model included.
        """
        source = Path(path).expanduser().absolute()
        arrays = self._load(source, None).arrays
        self._just_loaded = source
        return arrays

    def _new_run(self) -> tuple[GridChannel, Coordinator]:
        channel = GridChannel()
        return channel, Coordinator(self._options, channel)

    def _save(self, path: Path, result: Result) -> None:
        progress = checkpoints.Progress(self._completed_rounds, result)
        checkpoints.save(path, self._coordinator, self.strategy, progress)

    def _load(self, path: Path, like: ArrayRecord | None) -> Result:
        channel, coordinator = self._new_run()
        progress = checkpoints.load(path, coordinator, self.strategy, like)
        self._channel, self._coordinator = channel, coordinator
        self._completed_rounds = progress.completed_rounds
        logger.info("KLDSelect: resuming after round %d from %s", progress.completed_rounds, path)
        return progress.result

    def _train_messages(
        self,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        quotas: Mapping[NodeId, protocol.Quota],
    ) -> list[Message]:
        view = GridView(self._channel.grid, [int(node_id) for node_id in quotas])
        with inner.training_all(self.strategy, len(quotas)):
            drafts = list(
                self.strategy.configure_train(
                    server_round, arrays, ConfigRecord(dict(config)), view
                )
            )
        if not drafts:
            raise RuntimeError(
                f"{type(self.strategy).__name__}.configure_train returned no message for "
                f"a cohort of {len(quotas)}"
            )
        by_node: dict[NodeId, Message] = {d.metadata.dst_node_id: d for d in drafts}
        config_key = inner.setting(self.strategy, "configrecord_key", "config")
        return [
            _with_quota(by_node.get(node_id, drafts[0]), int(node_id), config_key, quota)
            for node_id, quota in quotas.items()
        ]


def _with_quota(draft: Message, node_id: int, config_key: str, quota: protocol.Quota) -> Message:
    # A strategy's messages share one RecordDict. The arrays may stay shared.
    content = RecordDict(dict(draft.content))
    config = content.get(config_key)
    given = dict(config) if isinstance(config, ConfigRecord) else {}
    content[config_key] = ConfigRecord({**given, **protocol.encode_quota(quota)})
    metadata = draft.metadata
    return Message(
        content,
        dst_node_id=node_id,
        message_type=metadata.message_type,
        ttl=metadata.ttl,
        group_id=metadata.group_id,
    )


def _note(
    history: dict[int, MetricRecord], server_round: int, metrics: MetricRecord | None
) -> None:
    if metrics is not None:
        history[server_round] = metrics
        own = {k: v for k, v in metrics.items() if not k.startswith("kldselect-")}
        if own:
            logger.info("\t└──> Metrics: %s", own)
