"""The optimisers as strategies of Flower's Message API."""

from collections.abc import Callable, Iterable
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flwr_kldselect.log import logger
from flwr_kldselect.npy import views
from flwr_kldselect.optimisers import muon, shampoo
from flwr_kldselect.optimisers.keywords import declares_keywords
from flwr_kldselect.optimisers.shell import Shell, Update

AggregateFn = Callable[[list[RecordDict], str], MetricRecord]


@declares_keywords(kw_only=True)
class FedAvgKeywords(FedAvg):
    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_train_nodes: int = 2
    min_evaluate_nodes: int = 2
    min_available_nodes: int = 2
    weighted_by_key: str = "num-examples"
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: AggregateFn | None = None  # type: ignore[assignment]
    evaluate_metrics_aggr_fn: AggregateFn | None = None  # type: ignore[assignment]


@declares_keywords(kw_only=True)
class _Strategy(Shell, FedAvgKeywords):
    def summary(self) -> None:
        logger.info(
            "\t├──> %s: learning rate %g over %d rounds, momentum %g, weight decay %g",
            type(self).__name__,
            *(self.learning_rate, self.num_rounds, self.momentum, self.weight_decay),
        )
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample as FedAvg does, and note the model that the updates start from."""
        self.begin(server_round, views(arrays))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Step in the direction of the replies' weighted average."""
        updates, metrics = self._updates(server_round, replies)
        stepped = ArrayRecord()
        for name, array in self.stepped(server_round, updates):
            stepped[name] = Array(array)
        return stepped or None, metrics

    def _updates(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[list[Update], MetricRecord | None]:
        inherited = super().aggregate_train
        if getattr(inherited, "__func__", None) is not FedAvg.aggregate_train:  # from a mixin
            average, metrics = inherited(server_round, replies)
            return [] if average is None else [(None, 1, views(average))], metrics
        valid = self._check_and_log_replies(replies, is_train=True)[0]
        contents = [reply.content for reply in valid]
        updates: list[Update] = [
            (reply.metadata.src_node_id, cast("float", own[self.weighted_by_key]), views(arrays))
            for reply in valid
            for own in reply.content.metric_records.values()
            for arrays in reply.content.array_records.values()
        ]
        aggregate = cast("AggregateFn", self.train_metrics_aggr_fn)  # FedAvg has set its default
        return updates, aggregate(contents, self.weighted_by_key) if contents else None


@declares_keywords(kw_only=True)
class ServerShampoo(_Strategy):
    """FedAvg with Shampoo as the server's optimiser, made for ``local_steps=1``.

    Each layer follows the Nesterov momentum of its averaged updates, whitened from
    both sides and scaled to a fixed size, so the clients' learning rate hardly matters.
    What no client changed stays as it is: whole arrays, and rows or columns of a layer.
    Integers, statistics and vectors that are not named ``weight`` or ``bias`` are averaged.
    An outlying update is scaled down or set aside, and ``discounts`` then has its factor.

    Parameters
    ----------
    num_rounds : int
        The length of the run. The learning rate falls linearly over it.
    learning_rate : float (default: 0.2)
        The norm of the first step, for each of a layer's outputs.
    momentum : float (default: 0.8)
        The share of the momentum that each round keeps, below 1.
    weight_decay : float (default: 0.25)
        Each step shrinks the layers by this times its learning rate.
    exempt : sequence of str
        Arrays that are only averaged, by name or by a pattern such as ``"head.*"``.
    resolution : float, optional
        A change up to this size is noise, and touches nothing. The default is 0, or in the
        legacy API under SecAgg+ that workflow's rounding error.
    fraction_train, fraction_evaluate, min_train_nodes, min_evaluate_nodes, \
min_available_nodes, weighted_by_key, arrayrecord_key, configrecord_key, \
train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        As for ``FedAvg``.

    References
    ----------
    V. Gupta et al., "Shampoo: Preconditioned Stochastic Tensor Optimization", ICML 2018.

    Examples
    --------
    >>> from flwr_kldselect import KLDSelect
    >>> optimiser = ServerShampoo(num_rounds=100)
    >>> strategy = KLDSelect(optimiser, selector="stratified", client_budget=128, local_steps=1)
    """

    learning_rate: float = shampoo.LEARNING_RATE
    weight_decay: float = shampoo.WEIGHT_DECAY
    _method = shampoo.SHAMPOO


@declares_keywords(kw_only=True)
class ServerMuon(_Strategy):
    """FedAvg with server momentum that moves every direction of a layer equally far.

    Each weight matrix or kernel follows the Nesterov momentum of its averaged
    updates, with all singular values set to the learning rate. A step's size is thus
    fixed, so momentum cannot run away as FedAvgM's does on one-class clients. Biases
    and other vectors are averaged. What no client changed stays as it is.

    It takes the keywords of ``ServerShampoo``. ``learning_rate``, the spectral norm of
    the first step, is 0.1 by default, and ``weight_decay`` 0.5.

    References
    ----------
    K. Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    S. Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    learning_rate: float = muon.LEARNING_RATE
    weight_decay: float = muon.WEIGHT_DECAY
    _method = muon.MUON
