"""Metrics that some nodes lack, such as the AUC of a node that holds one class."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from flwr_kldselect.selection.counts import Floats

Metrics = Mapping[str, Any]


class Gaps:
    """The values that are missing or not finite in a round's metrics.

    No number is made up for them: whatever depends on one is taken over the nodes that have it.
    """

    def __init__(self, nodes: Sequence[Metrics], weights: Sequence[float]) -> None:
        self._nodes, self._weights = [dict(metrics) for metrics in nodes], np.array(weights, float)
        # For each key with gaps: whether it is a list, and a row of numbers for each node.
        self._tables: dict[str, tuple[bool, Floats]] = {}
        for key in dict.fromkeys(key for metrics in nodes for key in metrics):
            values = [metrics.get(key) for metrics in nodes]
            lengths = {len(value) if isinstance(value, list) else None for value in values}
            if len(lengths) > 1 or not all(map(_is_whole, values)):
                self._tables[key] = _as_table(values)
        self.keys = list(self._tables)

    def padded(self) -> list[dict[str, Any]]:
        """Return the nodes' metrics with the same keys and lengths, as Flower needs them."""
        nodes = [dict(metrics) for metrics in self._nodes]
        for key, (is_list, table) in self._tables.items():
            for metrics, row in zip(nodes, table.tolist(), strict=True):
                if is_list or isinstance(metrics.get(key), list | None):
                    metrics[key] = row if is_list else row[0]
        return nodes

    def aggregated(
        self, aggregate: Callable[[dict[int, dict[str, Any]]], Metrics]
    ) -> dict[str, Any]:
        """Return what a function of the user's makes of the metrics, by each node's place.

        It may skip gaps by itself, sum, or rename. So it is asked with all nodes, and again
        with each set of nodes that has a value, for that key and for what came out as NaN.
        """
        padded = self.padded()

        def among(places: Sequence[int]) -> Metrics:
            try:
                return aggregate(
                    {i: {k: v for k, v in padded[i].items() if _is_finite(v)} for i in places}
                )
            except KeyError:
                return aggregate({i: padded[i] for i in places})

        groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for key, (is_list, table) in self._tables.items():
            for column in np.isfinite(table).T:
                groups[tuple(np.flatnonzero(column).tolist())] += [] if is_list else [key]
        result = dict(among(range(len(padded))))
        for group in sorted(groups, key=lambda group: (-len(group), group)):
            if 0 < len(group) < len(padded):
                better = among(group)
                _patch(result, better)
                result.update({key: better[key] for key in groups[group] if key in better})
        return result

    def mend(self, result: MutableMapping[str, Any]) -> None:
        """Give a key that came out as NaN its weighted mean, or remove it if it has none."""
        if not self.keys:
            return
        _patch(result, {key: self.mean(key) for key in self._tables})
        for key in [key for key, value in result.items() if not _is_finite(value)]:
            del result[key]

    def mean(self, key: str) -> Any:
        """Return a key's weighted mean over the nodes that have it, or NaN if none has."""
        is_list, table = self._tables[key]
        is_known = np.isfinite(table)
        with np.errstate(invalid="ignore"):
            means = self._weights @ np.where(is_known, table, 0) / (self._weights @ is_known)
        return means.tolist() if is_list else float(means[0])


def _as_table(values: list[Any]) -> tuple[bool, Floats]:
    given = [value for value in values if value is not None]
    is_list = 2 * sum(isinstance(value, list) for value in given) > len(given)
    # A single number among lists, a list among numbers, or the legacy API's text is a gap too.
    rows = [
        np.atleast_1d(v if isinstance(v, list if is_list else int | float) else []) for v in values
    ]
    table = np.full((len(rows), max(1 - is_list, *map(len, rows))), np.nan)
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    return is_list, table


def _patch(result: MutableMapping[str, Any], better: Metrics) -> None:
    for key, value in list(result.items()):
        if key in better and not _is_whole(value):
            other = better[key]
            if isinstance(value, list) and isinstance(other, list) and len(other) == len(value):
                other = [
                    float(a if _is_finite(a) else b) for a, b in zip(value, other, strict=True)
                ]
            result[key] = other


def _is_whole(value: object) -> bool:
    return all(map(_is_finite, value)) if isinstance(value, list) else _is_finite(value)


def _is_finite(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float | np.floating) else value is not None
