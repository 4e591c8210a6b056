"""Metrics that some nodes lack, such as the AUC of a node that holds one class.

Flower's strategies need the same keys from all nodes, and one NaN spoils a mean. A gap is
filled with the weighted mean of the other nodes' values, which leaves that mean as it is.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flwr_kldselect.selection.counts import Floats

Metrics = Mapping[str, Any]


def keys_with_gaps(nodes: Sequence[Metrics]) -> list[str]:
    """Return the keys that are missing or not finite on some node, or that differ in length."""
    keys = dict.fromkeys(key for metrics in nodes for key in metrics)
    lengths = {key: {_length(metrics.get(key)) for metrics in nodes} for key in keys}
    return [key for key, found in lengths.items() if None in found or len(found) > 1]


def filled(
    nodes: Sequence[Metrics], weights: Sequence[float], keys: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the nodes' metrics without gaps in these keys, unless no node has a value."""
    whole = [dict(metrics) for metrics in nodes]
    for key in keys:
        values = _filled([metrics.get(key) for metrics in nodes], np.array(weights, dtype=float))
        for metrics, value in zip(whole, values, strict=True):
            metrics[key] = value
    return whole


def among_holders(
    nodes: Sequence[Metrics], keys: Sequence[str], aggregate: Callable[[Sequence[int]], Metrics]
) -> dict[str, Any]:
    """Aggregate each key over the places of the nodes that have it, as a sum must be."""
    groups = defaultdict(list)
    for key in keys:
        groups[tuple(i for i, m in enumerate(nodes) if is_defined(m.get(key)))].append(key)
    return {
        key: value
        for holders, own in groups.items()
        if 0 < len(holders) < len(nodes)
        for key, value in aggregate(holders).items()
        if key in own
    }


def only_defined(metrics: Metrics) -> dict[str, Any]:
    """Return the metrics without the numbers that are not finite."""
    return {key: value for key, value in metrics.items() if is_defined(value)}


def is_defined(value: object) -> bool:
    """Tell whether there is a value, and not NaN or infinity."""
    return math.isfinite(value) if isinstance(value, float) else value is not None


def _length(value: object) -> int | None:
    """Return a list's length, -1 for a single value, or None if there is a gap."""
    if isinstance(value, list):
        return len(value) if all(map(is_defined, value)) else None
    return -1 if is_defined(value) else None


def _filled(values: list[Any], weights: Floats) -> list[Any]:
    given = [value for value in values if value is not None]
    if any(isinstance(value, str | bytes) for value in given):  # the legacy API allows text
        return [given[0] if value is None else value for value in values]
    is_list = 2 * sum(isinstance(value, list) for value in given) > len(given)
    # A single number among lists, or a list among numbers, is a gap too.
    fits = [value is not None and isinstance(value, list) == is_list for value in values]
    rows = [np.atleast_1d(value if fit else []) for value, fit in zip(values, fits, strict=True)]
    table = np.full((len(rows), max(map(len, rows))), np.nan)
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    is_known = np.isfinite(table)
    with np.errstate(invalid="ignore"):
        means = weights @ np.where(is_known, table, 0) / (weights @ is_known)
    whole = np.where(is_known, table, means).tolist()
    return [
        value if fit and known.all() else (row if is_list else row[0])
        for value, fit, known, row in zip(values, fits, is_known, whole, strict=True)
    ]
