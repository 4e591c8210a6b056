"""The server optimiser of the recommended recipe."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from numpy.typing import NDArray

from flwr_kldselect.checks import (
    check_positive,
    check_real,
    check_whole,
    first_mismatch,
    suggesting_keywords,
)
from flwr_kldselect.log import logger
from flwr_kldselect.selection.counts import Floats

# Directions weaker than this share of the strongest are noise, and are not raised.
_NOISE_FLOOR = 1e-3


class ServerMuon(FedAvg):
    """FedAvg with server momentum that moves every direction of a layer equally far.

    Each weight matrix or kernel follows the Nesterov momentum of its averaged
    updates, with all singular values set to the learning rate. A step's size is thus
    fixed, so momentum cannot run away as FedAvgM's does on one-class clients. Biases,
    other vectors and integer arrays are averaged, and frozen arrays stay as they are.

    Parameters
    ----------
    num_rounds : int
        The length of the run. The learning rate falls linearly over it.
    learning_rate : float (default: 0.1)
        The spectral norm of the first step.
    momentum : float (default: 0.8)
        The share of the momentum that each round keeps, below 1.
    weight_decay : float (default: 0.5)
        Each step shrinks the weights by this times its learning rate.
    fraction_train, fraction_evaluate, min_train_nodes, min_evaluate_nodes, \
min_available_nodes, weighted_by_key, arrayrecord_key, configrecord_key, \
train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        As for ``FedAvg``.

    References
    ----------
    K. Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    S. Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    @suggesting_keywords
    def __init__(
        self,
        *,
        num_rounds: int,
        learning_rate: float = 0.1,
        momentum: float = 0.8,
        weight_decay: float = 0.5,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: Callable[[list[RecordDict], str], MetricRecord] | None = None,
        evaluate_metrics_aggr_fn: Callable[[list[RecordDict], str], MetricRecord] | None = None,
    ) -> None:
        super().__init__(
            fraction_train=fraction_train,
            fraction_evaluate=fraction_evaluate,
            min_train_nodes=min_train_nodes,
            min_evaluate_nodes=min_evaluate_nodes,
            min_available_nodes=min_available_nodes,
            weighted_by_key=weighted_by_key,
            arrayrecord_key=arrayrecord_key,
            configrecord_key=configrecord_key,
            train_metrics_aggr_fn=train_metrics_aggr_fn,
            evaluate_metrics_aggr_fn=evaluate_metrics_aggr_fn,
        )
        self.num_rounds = check_whole("num_rounds", num_rounds, 1)
        self.learning_rate = check_positive("learning_rate", learning_rate)
        self.momentum = check_real("momentum", momentum, 0, 1)
        if self.momentum == 1:
            raise ValueError("momentum must be below 1, or no update would ever count")
        self.weight_decay = check_real("weight_decay", weight_decay)
        if self.learning_rate * self.weight_decay > 1:
            raise ValueError(
                f"learning_rate={learning_rate} times weight_decay={weight_decay} is above 1, "
                "which would flip the sign of the weights"
            )
        self._sent = ArrayRecord()
        self._momenta: dict[str, Floats] = {}

    def summary(self) -> None:
        """Log the settings."""
        logger.info(
            "\t├──> ServerMuon: learning rate %g over %d rounds, momentum %g, weight decay %g",
            self.learning_rate,
            self.num_rounds,
            self.momentum,
            self.weight_decay,
        )
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample as FedAvg does, and note the model that the updates start from."""
        if server_round == 1:
            self._momenta = {}
        if server_round == self.num_rounds + 1:
            logger.warning(
                "ServerMuon: the run goes on past num_rounds=%d, at the last and lowest "
                "learning rate",
                self.num_rounds,
            )
        self._sent = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average the replies, and step in the direction of that average."""
        replies = list(replies)
        averages, metrics = super().aggregate_train(server_round, replies)
        if averages is None:
            return None, metrics
        shapes = ({n: a.shape for n, a in model.items()} for model in (averages, self._sent))
        if mismatch := first_mismatch(*shapes):
            name, found, expected = mismatch
            raise ValueError(
                f"array {name!r} is {found} in the updates, and {expected} in the model "
                "that configure_train sent"
            )
        updates = [
            record
            for r in replies
            if r.has_content()
            for record in r.content.array_records.values()
        ]
        rate = self.learning_rate * max(1, self.num_rounds + 1 - server_round) / self.num_rounds
        for name, sent in self._sent.items():
            weights = sent.numpy()
            # The average of a frozen array has rounding errors, which a step would blow up.
            if all(_is_unchanged(update[name].numpy(), weights) for update in updates):
                averages[name] = sent
            elif _is_layer(updates[0][name]):
                averages[name] = Array(self._step(name, weights, averages[name].numpy(), rate))
        return averages, metrics

    def _step(
        self, name: str, weights: NDArray[Any], average: NDArray[Any], rate: float
    ) -> NDArray[Any]:
        change, kept = average.astype(np.float64) - weights, self.momentum
        self._momenta[name] = kept * self._momenta.get(name, 0.0) + (1 - kept) * change
        direction = _orthogonalised(kept * self._momenta[name] + (1 - kept) * change)
        stepped: NDArray[Any] = weights + rate * (direction - self.weight_decay * weights)
        return stepped.astype(average.dtype)


def _is_layer(array: Array) -> bool:
    return np.dtype(array.dtype).kind == "f" and sum(size > 1 for size in array.shape) > 1


def _is_unchanged(update: NDArray[Any], sent: NDArray[Any]) -> bool:
    return np.array_equal(update, sent.astype(update.dtype, copy=False))


def _orthogonalised(change: Floats) -> Floats:
    """Return ``change`` with its singular values raised to 1."""
    # A kernel's outputs are its first axis in PyTorch, and its last in Keras and JAX.
    shape = change.squeeze().shape
    matrix = (
        change.reshape(shape[0], -1) if shape[0] >= shape[-1] else change.reshape(-1, shape[-1])
    )
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    # Through the smaller Gram matrix, which is much faster than an SVD.
    squares, vectors = np.linalg.eigh(wide @ wide.T)
    if squares[-1] <= 0:
        return np.zeros_like(change)
    even: Floats = (vectors / np.sqrt(squares + _NOISE_FLOOR**2 * squares[-1])) @ vectors.T @ wide
    return (even.T if is_tall else even).reshape(change.shape)
