"""Saving and restoring what the wrapped strategy carries from round to round."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from flwr_kldselect.flower.inner import is_built_in, layers
from flwr_kldselect.log import logger

Arrays = dict[str, NDArray[Any]]

# By base class. The other built-in strategies set their state anew in each round.
_STATE = {
    "FedAvgM": ("momentum_vector", "current_arrays"),
    "FedOpt": ("m_t", "v_t"),
    "ServerMuon": ("_momenta",),
    "DifferentialPrivacyAdaptiveBase": ("clipping_norm",),
}


def capture(strategy: object) -> dict[str, Arrays]:
    """Return the state as groups of arrays, named ``layer/attribute``."""
    groups = {}
    for group, layer, name in _attributes(strategy):
        value = getattr(layer, name)
        if isinstance(value, ArrayRecord):
            groups[group] = {key: array.numpy() for key, array in value.items()}
        elif isinstance(value, list):
            groups[group] = {str(i): np.asarray(array) for i, array in enumerate(value)}
        elif isinstance(value, dict):
            groups[group] = {key: np.asarray(array) for key, array in value.items()}
        elif value is not None:
            groups[group] = {"value": np.array(value)}
    return groups


def restore(strategy: object, groups: Mapping[str, Arrays]) -> None:
    """Put back what ``capture`` returned."""
    for group, layer, name in _attributes(strategy):
        arrays = groups.get(group)
        value: object = arrays
        if arrays is not None and name == "current_arrays":
            value = ArrayRecord({key: Array(array) for key, array in arrays.items()})
        elif arrays is not None and name == "momentum_vector":
            value = list(arrays.values())
        elif arrays is not None and name == "clipping_norm":
            value = float(arrays["value"])
        setattr(layer, name, value)
    for layer in layers(strategy):
        if not is_built_in(layer):
            logger.warning(
                "KLDSelect: %s is not one of Flower's strategies, so any state of its "
                "own is not in the checkpoint",
                type(layer).__name__,
            )


def _attributes(strategy: object) -> list[tuple[str, object, str]]:
    return [
        (f"{depth}/{name.removeprefix('_')}", layer, name)
        for depth, layer in enumerate(layers(strategy))
        for cls in type(layer).__mro__
        for name in _STATE.get(cls.__name__, ())
    ]
