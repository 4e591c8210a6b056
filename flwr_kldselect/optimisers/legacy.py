"""The optimisers as strategies of Flower's legacy API, as SecAgg+ needs."""

import io
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
from flwr.common import (
    FitIns,
    FitRes,
    MetricsAggregationFn,
    NDArrays,
    Parameters,
    Scalar,
    bytes_to_ndarray,
    ndarray_to_bytes,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from flwr_kldselect.optimisers.arrays import Model
from flwr_kldselect.optimisers.muon import Muon
from flwr_kldselect.optimisers.rule import Rule, check_updates
from flwr_kldselect.optimisers.shampoo import Shampoo

_Scalars = dict[str, Scalar]
# At its default settings, SecAgg+ rounds each weight times its node's examples to this step.
_SECAGG_STEP = 2 * 8 / 2**22 * 1000


@dataclass(kw_only=True, eq=False, repr=False)
class _Sampling(FedAvg):
    """FedAvg's keywords, so that they show in the signatures."""

    fraction_fit: float = 1.0
    fraction_evaluate: float = 1.0
    min_fit_clients: int = 2
    min_evaluate_clients: int = 2
    min_available_clients: int = 2
    evaluate_fn: Callable[[int, NDArrays, _Scalars], tuple[float, _Scalars] | None] | None = None
    on_fit_config_fn: Callable[[int], _Scalars] | None = None
    on_evaluate_config_fn: Callable[[int], _Scalars] | None = None
    accept_failures: bool = True
    initial_parameters: Parameters | None = None
    fit_metrics_aggregation_fn: MetricsAggregationFn | None = None
    evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None


class _Shell(Rule, _Sampling):
    """Samples as FedAvg does, and steps by its rule."""

    def __post_init__(self) -> None:
        super(_Sampling, self).__init__(
            **{f.name: getattr(self, f.name) for f in fields(_Sampling)}
        )
        super().__post_init__()
        self._sent = Parameters([], "")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_rounds={self.num_rounds})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Sample as FedAvg does, and note the model that the updates start from."""
        # A copy of the list, which Flower's workflows may empty as they send it.
        self._sent = Parameters(list(parameters.tensors), parameters.tensor_type)
        self.begin(server_round, as_model(self._sent))
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, _Scalars]:
        """Step in the direction of the results' weighted average."""
        if not results or (failures and not self.accept_failures):
            return None, {}
        metrics: _Scalars = {}
        if self.fit_metrics_aggregation_fn:
            metrics = self.fit_metrics_aggregation_fn(
                [(r.num_examples, r.metrics) for _, r in results]
            )
        sent = as_model(self._sent)
        updates = [(float(res.num_examples), as_model(res.parameters)) for _, res in results]
        noise = 0.0
        # Secure aggregation hands out one sum, as the result of every node.
        if len(results) > 1 and all(r.parameters is results[0][1].parameters for _, r in results):
            noise = _SECAGG_STEP * len(updates) / sum(weight for weight, _ in updates)
            updates = updates[:1]
        tensors = [
            ndarray_to_bytes(self.stepped(server_round, name, sent, updates, noise))
            for name in check_updates(sent, updates)
        ]
        return Parameters(tensors, self._sent.tensor_type), metrics


@dataclass(kw_only=True, eq=False, repr=False)
class ServerShampoo(Shampoo, _Shell):
    """``flwr_kldselect.ServerShampoo``, with the keywords of the legacy ``FedAvg``.

    The arrays' names, for ``exempt``, are their positions: ``"0"``, ``"1"`` and so on.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class ServerMuon(Muon, _Shell):
    """``flwr_kldselect.ServerMuon``, with the keywords of the legacy ``FedAvg``."""


def as_model(parameters: Parameters) -> Model:
    """Return parameters in the form that the optimisers read."""
    tensors = {str(position): tensor for position, tensor in enumerate(parameters.tensors)}
    shapes = {name: _shape(tensor) for name, tensor in tensors.items()}
    return Model(shapes, lambda name: bytes_to_ndarray(tensors[name]))


def _shape(tensor: bytes) -> tuple[int, ...]:
    file = io.BytesIO(tensor)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)[0]
