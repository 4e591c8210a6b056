"""What is known of the wrapped strategy: its needs, its sampling and its memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord

from flwr_kldselect.log import logger
from flwr_kldselect.server.options import ServerOptions
from flwr_kldselect.server.snapshot import Snapshot, Snapshots


@dataclass(frozen=True)
class _Facts:
    """What sets a strategy apart. Subclasses inherit all but ``only_reads_updates``."""

    only_reads_updates: bool = False
    unbalances: str = ""
    # The attributes that it carries from round to round, and does not set anew in each.
    memory: tuple[str, ...] = ()
    needed_metric: str = ""
    divides_by_norm: bool = False
    grows: bool = False
    # Its step on an array can go past the nodes' average.
    overshoots: bool = False


_UNWEIGHTED, _DISCARDING = "ignores num-examples", "keeps only some of a round's updates"
# By class name, which is the same in both of Flower's APIs.
_FACTS = {
    "FedAvg": _Facts(only_reads_updates=True),
    "FedProx": _Facts(only_reads_updates=True),
    "FedAvgM": _Facts(only_reads_updates=True, memory=("momentum_vector", "current_arrays")),
    "FedOpt": _Facts(memory=("m_t", "v_t"), overshoots=True),
    "FedAdam": _Facts(only_reads_updates=True),
    "FedAdagrad": _Facts(only_reads_updates=True),
    "FedYogi": _Facts(only_reads_updates=True),
    "ServerMuon": _Facts(only_reads_updates=True, memory=("_momenta",)),
    "ServerShampoo": _Facts(only_reads_updates=True, memory=("_momenta", "_factors")),
    "FedMedian": _Facts(unbalances=_UNWEIGHTED),
    "FedTrimmedAvg": _Facts(unbalances=_UNWEIGHTED),
    "Bulyan": _Facts(unbalances=_UNWEIGHTED),
    "QFedAvg": _Facts(unbalances=_UNWEIGHTED),
    "Krum": _Facts(unbalances=_DISCARDING),
    "MultiKrum": _Facts(unbalances=_DISCARDING),
    "FedXgbBagging": _Facts(unbalances=_UNWEIGHTED, grows=True),
    "FedXgbCyclic": _Facts(unbalances=_DISCARDING, grows=True),
    "FedXgbNnAvg": _Facts(grows=True),
    "DifferentialPrivacyAdaptiveBase": _Facts(memory=("clipping_norm",)),
    "DifferentialPrivacyServerSideFixedClipping": _Facts(divides_by_norm=True),
    "DifferentialPrivacyServerSideAdaptiveClipping": _Facts(divides_by_norm=True),
    "DifferentialPrivacyClientSideAdaptiveClipping": _Facts(needed_metric="norm_bit"),
}

# Both APIs' names for the same things.
_TRAIN_FRACTIONS = ("fraction_train", "fraction_fit")
_TRAIN_MINIMUMS = ("min_train_nodes", "min_fit_clients")
_EVALUATE_MINIMUMS = ("min_evaluate_nodes", "min_evaluate_clients")
_AVAILABLE_MINIMUMS = ("min_available_nodes", "min_available_clients")


class Wrapped:
    """A view of a strategy and those that it wraps in turn. It keeps nothing of its own.

    Attributes
    ----------
    is_plain, evaluates_plainly : bool
        No code of the user's aggregates the train replies, or the evaluations.
    needed_updates : int
        The fewest updates that it can aggregate.
    """

    def __init__(self, strategy: object) -> None:
        self._layers: list[Any] = [strategy]
        while (inner := getattr(self._layers[-1], "strategy", None)) not in (None, *self._layers):
            self._layers.append(inner)
        self._names = [cls.__name__ for layer in self._layers for cls in type(layer).__mro__]
        facts = [_FACTS[name] for name in self._names if name in _FACTS]
        own = _FACTS.get(type(strategy).__name__, _Facts())
        self.only_reads_updates = _is_built_in(type(strategy)) and own.only_reads_updates
        self.is_plain = self._inherits("aggregate_train", "aggregate_fit")
        self.evaluates_plainly = self._inherits("aggregate_evaluate")
        self.has_fixed_shapes = not any(f.grows for f in facts)
        self.overshoots = any(f.overshoots for f in facts) or self.setting("server_momentum", 0) > 0
        self.needs_movement = any(f.divides_by_norm for f in facts)
        keys = (self.setting("train_loss_key", None), *(f.needed_metric for f in facts))
        self.needed_metrics: tuple[str, ...] = tuple(filter(None, keys))
        # Privacy noise is scaled to num_sampled_clients, and too weak for fewer.
        self.needed_updates: int = self.setting("num_sampled_clients", 1)
        if "Bulyan" in self._names:
            faulty = max(self.setting(f"num_malicious_{n}", 0) for n in ("nodes", "clients"))
            self.needed_updates = max(self.needed_updates, 4 * faulty + 3)
        self.weight_key: str = self.setting("weighted_by_key", "num-examples")
        self.classes = [type(layer).__name__ for layer in self._layers]

    @property
    def evaluates(self) -> bool:
        """Tell whether federated evaluation is on. A run may switch it from round to round."""
        return bool(self.setting("fraction_evaluate", None) != 0)

    def setting(self, name: str, default: Any) -> Any:
        """Return an attribute of the innermost layer that has it."""
        found = [getattr(layer, name) for layer in self._layers if hasattr(layer, name)]
        return found[-1] if found else default

    def reconcile(self, options: ServerOptions) -> None:
        """Refuse or warn about clashes, and raise ``min_clients`` to what is needed."""
        if "KLDSelect" in self._names:
            raise ValueError("KLDSelect cannot wrap another KLDSelect")
        if self.setting("accountant", None) is not None:
            raise ValueError(
                "a privacy accountant needs a fixed cohort with equal weights, and "
                "KLDSelect gives neither: its epsilon would be wrong"
            )
        if self.needed_updates > options.seats:
            raise ValueError(
                f"the wrapped strategy needs {self.needed_updates} updates a round (4f+3 for "
                "Bulyan, num_sampled_clients for privacy noise), but max_clients and "
                f"round_budget allow {options.seats}"
            )
        options.min_clients = max(options.min_clients, self.needed_updates)
        if self.setting("num_sampled_clients", 0):
            logger.warning(
                "KLDSelect: Flower's differential privacy wrappers assume uniformly sampled "
                "clients of equal weight. Here both depend on the data, so the usual "
                "guarantee does not hold"
            )
        if name := next((n for n in self._names if _FACTS.get(n, _Facts()).unbalances), None):
            logger.warning(
                "KLDSelect: %s %s, so the aggregate is not balanced as the quotas are",
                *(name, _FACTS[name].unbalances),
            )
        if callable(start := getattr(self._layers[0], "start", None)) and not _is_built_in(start):
            logger.warning(
                "KLDSelect: %s overrides start(), which is not run, since KLDSelect has its own "
                "loop. To log, save or stop early, give KLDSelect.start on_round=, evaluate_fn= "
                "or checkpoint=, or loop over configure_train and aggregate_train yourself",
                self.classes[0],
            )

    def training_all(self, num_nodes: int) -> AbstractContextManager[None]:
        """Set its sampling aside, so that it takes every node in view."""
        minimums = dict.fromkeys(_TRAIN_MINIMUMS + _AVAILABLE_MINIMUMS, num_nodes)
        return self._overriding({**dict.fromkeys(_TRAIN_FRACTIONS, 1.0), **minimums})

    def evaluating_among(self, num_nodes: int) -> AbstractContextManager[None]:
        """Lower its minimums to the nodes at hand, where it would wait for ever."""
        needs = {name: self.setting(name, 0) for name in _EVALUATE_MINIMUMS + _AVAILABLE_MINIMUMS}
        if max(needs.values()) > num_nodes:
            logger.warning(
                "KLDSelect: federated evaluation expected %d nodes, but goes on with the %d found",
                *(max(needs.values()), num_nodes),
            )
        # FedXgbCyclic reads the train minimum in evaluation too.
        needs.update({name: self.setting(name, 0) for name in _TRAIN_MINIMUMS})
        return self._overriding({name: min(need, num_nodes) for name, need in needs.items()})

    def adapting(self, name: str, adapter: Callable[..., object]) -> AbstractContextManager[None]:
        """Call a metrics function of the user's, if there is one, through an adapter."""
        own = self.setting(name, None)
        is_own = own is not None and not _is_built_in(own)
        return self._overriding({name: partial(adapter, own)} if is_own else {})

    @contextmanager
    def _overriding(self, values: Mapping[str, object]) -> Iterator[None]:
        """Give attributes other values for a while, in every layer that has them."""
        saved = [
            (layer, name, getattr(layer, name))
            for layer in self._layers
            for name in values
            if name in vars(layer)
        ]
        try:
            for layer, name, _ in saved:
                setattr(layer, name, values[name])
            yield
        finally:
            for layer, name, value in saved:
                setattr(layer, name, value)

    def snapshots(self) -> Snapshots:
        """Return its memory, with a part for each ``layer/attribute``."""
        snapshots = {}
        for part, layer, name in self._memory():
            value = getattr(layer, name)
            if isinstance(value, ArrayRecord):
                value = {key: array.numpy() for key, array in value.items()}
            elif isinstance(value, list):
                value = {str(position): array for position, array in enumerate(value)}
            if value is not None:
                arrays = value if isinstance(value, dict) else {"value": value}
                snapshots[part] = Snapshot(arrays={k: np.asarray(a) for k, a in arrays.items()})
        return snapshots

    def restore(self, snapshots: Snapshots) -> None:
        """Take back what ``snapshots`` gave."""
        for part, layer, name in self._memory():
            setattr(layer, name, _remembered(name, snapshots[part]) if part in snapshots else None)
        for layer in self._layers:
            if not _is_built_in(type(layer)):
                logger.warning(
                    "KLDSelect: %s is not one of Flower's strategies, so any state of its "
                    "own is not in the checkpoint",
                    type(layer).__name__,
                )

    def _inherits(self, *methods: str) -> bool:
        found = (getattr(layer, method, None) for layer in self._layers for method in methods)
        return all(map(_is_built_in, filter(None, found)))

    def _memory(self) -> list[tuple[str, object, str]]:
        return [
            (f"{depth}/{name.removeprefix('_')}", layer, name)
            for depth, layer in enumerate(self._layers)
            for cls in type(layer).__mro__
            for name in _FACTS.get(cls.__name__, _Facts()).memory
        ]


def _remembered(name: str, snapshot: Snapshot) -> object:
    if name == "current_arrays":
        return ArrayRecord({key: Array(array) for key, array in snapshot.arrays.items()})
    if name == "momentum_vector":
        return list(snapshot.arrays.values())
    return float(snapshot.arrays["value"]) if name == "clipping_norm" else snapshot.arrays


def _is_built_in(code: object) -> bool:
    """Tell whether a class or a method is Flower's or this package's, and so is known."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("flwr", "flwr_kldselect")
