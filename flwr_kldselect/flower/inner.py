"""Making the wrapped strategy address exactly the nodes that it is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr_kldselect.log import logger

# Both APIs' names for the same settings.
_TRAIN_FRACTIONS = ("fraction_train", "fraction_fit")
_TRAIN_MINIMUMS = ("min_train_nodes", "min_fit_clients")
_EVALUATE_FRACTIONS = ("fraction_evaluate",)
_EVALUATE_MINIMUMS = ("min_evaluate_nodes", "min_evaluate_clients")
_AVAILABLE_MINIMUMS = ("min_available_nodes", "min_available_clients")


def layers(strategy: object) -> list[Any]:
    """Return a strategy and those that it wraps, from the outside in."""
    chain = [strategy]
    while (inner := getattr(chain[-1], "strategy", None)) is not None and inner not in chain:
        chain.append(inner)
    return chain


def setting(strategy: object, name: str, default: Any) -> Any:
    """Return an attribute of the innermost layer that has it."""
    found = [getattr(layer, name) for layer in layers(strategy) if hasattr(layer, name)]
    return found[-1] if found else default


def is_built_in(strategy: object) -> bool:
    """Tell whether the strategy's class is Flower's or this package's, and so is known."""
    return type(strategy).__module__.partition(".")[0] in ("flwr", "flwr_kldselect")


def skips_evaluation(strategy: object) -> bool:
    """Tell whether federated evaluation is switched off."""
    return any(setting(strategy, name, None) == 0 for name in _EVALUATE_FRACTIONS)


@contextmanager
def training_all(strategy: object, num_nodes: int) -> Iterator[None]:
    """Set the strategy's sampling aside, so that it takes every node in view."""
    values: dict[str, float] = dict.fromkeys(_TRAIN_FRACTIONS, 1.0)
    values.update(dict.fromkeys(_TRAIN_MINIMUMS + _AVAILABLE_MINIMUMS, num_nodes))
    with _overridden(strategy, values):
        yield


@contextmanager
def evaluating_among(strategy: object, num_nodes: int) -> Iterator[None]:
    """Lower the strategy's minimums to the nodes at hand, where it would wait for ever."""
    needs = {name: setting(strategy, name, 0) for name in _EVALUATE_MINIMUMS + _AVAILABLE_MINIMUMS}
    if max(needs.values()) > num_nodes:
        logger.warning(
            "KLDSelect: federated evaluation expected %d nodes, but goes on with the %d found",
            max(needs.values()),
            num_nodes,
        )
    # FedXgbCyclic reads the train minimum in evaluation too.
    needs.update({name: setting(strategy, name, 0) for name in _TRAIN_MINIMUMS})
    with _overridden(strategy, {name: min(need, num_nodes) for name, need in needs.items()}):
        yield


@contextmanager
def _overridden(strategy: object, values: dict[str, float]) -> Iterator[None]:
    saved = [
        (layer, name, getattr(layer, name))
        for layer in layers(strategy)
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
