"""The strategy for Flower's legacy API."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import TypeVar, Unpack

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy

from flwr_kldselect import protocol
from flwr_kldselect.checks import brief, check_real
from flwr_kldselect.flower import compatibility, inner
from flwr_kldselect.flower.aggregation import GuardedAggregation
from flwr_kldselect.flower.arrays import NUMPY_STYPE, check_model
from flwr_kldselect.flower.proxy_channel import ProxyChannel
from flwr_kldselect.flower.replies import LayoutVote, check_weight
from flwr_kldselect.log import logger, one_line
from flwr_kldselect.selection.request import Selector
from flwr_kldselect.server.channel import NodeId
from flwr_kldselect.server.coordinator import Coordinator, Update
from flwr_kldselect.server.options import ServerKeywords, ServerOptions
from flwr_kldselect.server.report import RoundReport, as_metrics

_Res = TypeVar("_Res", FitRes, EvaluateRes)


class KLDSelect(Strategy):
    """``flwr_kldselect.KLDSelect`` for the strategies of ``flwr.server.strategy``.

    It takes the same keywords. The pre-round uses ``get_properties``, and each
    client's quota is in its ``FitIns.config``.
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
                f"strategy must be an instance from flwr.server.strategy, got {brief(strategy)}"
            )
        settings = ServerOptions.from_keywords(
            max_clients=max_clients, kld_threshold=kld_threshold, selector=selector, **options
        )
        compatibility.reconcile(self.strategy, settings)
        self._channel = ProxyChannel()
        self._coordinator = Coordinator(settings, self._channel)
        self._guarded = GuardedAggregation(self.strategy)
        self._fit_vote, self._evaluate_vote = LayoutVote(), LayoutVote()
        self._sent = Parameters([], NUMPY_STYPE)
        self._trainers: list[NodeId] = []
        self._evaluators: list[NodeId] = []

    def __repr__(self) -> str:
        """Return the main settings."""
        return f"KLDSelect({self.strategy!r}, {self._coordinator.describe_settings()})"

    @property
    def plans(self) -> Mapping[int, RoundReport]:
        """Return the latest rounds' plans and outcomes, by round."""
        return MappingProxyType(self._coordinator.reports)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Pass through to the wrapped strategy."""
        return self.strategy.initialize_parameters(client_manager)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Pass through to the wrapped strategy."""
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Plan the round, and give each member its own config with its quota."""
        if self._coordinator.has_open_round:
            logger.warning(
                "KLDSelect: the last round was never aggregated, as when SecAgg+ loses too many "
                "clients, and Flower does not say which failed. A higher min_clients helps"
            )
        self._channel.manager = client_manager
        quotas = self._coordinator.open_round(server_round)
        self._trainers = list(quotas)
        if not quotas:
            return []
        self._sent = parameters
        proxies = [self._channel.proxies[node_id] for node_id in quotas]
        with inner.training_all(self.strategy, len(proxies)):
            drafts = self.strategy.configure_fit(server_round, parameters, _ManagerView(proxies))
        if not drafts:
            return []
        by_cid = {proxy.cid: ins for proxy, ins in drafts}
        instructions = []
        for proxy, quota in zip(proxies, quotas.values(), strict=True):
            ins = by_cid.get(proxy.cid, drafts[0][1])
            config = {**ins.config, **protocol.as_scalars(protocol.encode_quota(quota))}
            instructions.append((proxy, FitIns(ins.parameters, config)))
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Aggregate the usable results, each weighted by at most its quota."""
        by_cid: dict[NodeId, tuple[ClientProxy, FitRes]] = {p.cid: (p, res) for p, res in results}
        updates, layouts, causes = {}, {}, _missing(self._trainers, by_cid, failures)
        for cid in filter(by_cid.__contains__, self._trainers):
            res = by_cid[cid][1]
            try:
                updates[cid] = Update(check_weight("num_examples", res.num_examples, is_train=True))
                layouts[cid] = self._layout(res)
            except ValueError as error:
                causes[cid] = str(error)
        causes.update(self._fit_vote.outvoted(layouts))
        weights, report = self._coordinator.close_round(updates, causes)
        usable = [
            (by_cid[cid][0], replace(by_cid[cid][1], num_examples=int(weight)))
            for cid, weight in weights.items()
        ]
        refused = [pair for cid, pair in by_cid.items() if cid not in weights]
        aggregate = partial(
            self.strategy.aggregate_fit, server_round, usable, [*failures, *refused]
        )
        parameters, metrics = self._guarded(len(usable), aggregate) or (None, {})
        return parameters, {**metrics, **as_metrics(report)}

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Let the wrapped strategy sample among the healthy nodes, with no quotas."""
        instructions: list[tuple[ClientProxy, EvaluateIns]] = []
        if not inner.skips_evaluation(self.strategy):
            unfit = self._coordinator.unfit_for_evaluation()
            proxies = [p for cid, p in client_manager.all().copy().items() if cid not in unfit]
            with inner.evaluating_among(self.strategy, len(proxies)):
                if proxies:
                    view = _ManagerView(proxies)
                    instructions = self.strategy.configure_evaluate(server_round, parameters, view)
        self._evaluators = [proxy.cid for proxy, _ in instructions]
        return instructions

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Aggregate the usable results."""
        causes = _missing(self._evaluators, [proxy.cid for proxy, _ in results], failures)
        layouts: dict[NodeId, frozenset[str]] = {}
        for proxy, res in results:
            try:
                check_real("the size of the loss", abs(res.loss))
                if check_weight("num_examples", res.num_examples, is_train=False):
                    layouts[proxy.cid] = frozenset(res.metrics)
            except ValueError as error:
                causes[proxy.cid] = str(error)
        causes.update(self._evaluate_vote.outvoted(layouts))
        self._coordinator.close_evaluation(self._evaluators, causes)
        usable = [(p, res) for p, res in results if p.cid in layouts and p.cid not in causes]
        if not usable:
            return None, {}
        return self.strategy.aggregate_evaluate(server_round, usable, failures)

    def _layout(self, res: FitRes) -> frozenset[str]:
        for key in compatibility.needed_metrics(self.strategy):
            if key not in res.metrics:
                raise ValueError(f"its metrics have no {key!r}")
        has_fixed_shapes = compatibility.has_fixed_shapes(self.strategy)
        if not has_fixed_shapes or (self._sent.tensors and self._sent.tensor_type != NUMPY_STYPE):
            return frozenset(res.metrics)  # the app's own encoding
        update, sent = (
            {str(i): t for i, t in enumerate(p.tensors)} for p in (res.parameters, self._sent)
        )
        must_move = compatibility.clips_updates(self.strategy)
        _, layout = check_model(update, sent, has_fixed_shapes=True, must_move=must_move)
        return frozenset({*layout, *res.metrics})


def _missing(
    asked: list[NodeId],
    answered: Iterable[NodeId],
    failures: list[tuple[ClientProxy, _Res] | BaseException],
) -> dict[NodeId, str]:
    """Return a cause for each node without a result. Flower's errors name no node."""
    errors = [f if isinstance(f, BaseException) else f[1].status.message for f in failures]
    cause = "no result" + (
        f"; the round's first error was {one_line(str(errors[0]))}" if errors else ""
    )
    return dict.fromkeys(set(asked) - set(answered), cause)


class _ManagerView(SimpleClientManager):
    """A manager of only some clients, which never waits for more."""

    def __init__(self, proxies: list[ClientProxy]) -> None:
        super().__init__()
        for proxy in proxies:
            self.register(proxy)

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        """Tell at once whether there are enough clients."""
        return len(self) >= num_clients
