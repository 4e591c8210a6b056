"""Who is known, what they hold, and which node speaks for them."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from flwr_kldselect.log import logger
from flwr_kldselect.protocol import Histogram
from flwr_kldselect.selection.counts import Ints, column_sums, row_sums, widen
from flwr_kldselect.selection.state import initial_state, realign
from flwr_kldselect.server.channel import NodeId
from flwr_kldselect.server.options import ServerOptions
from flwr_kldselect.server.strays import find_loner, find_strays


class Roster:
    """A table with one row for each stable key, in the keys' order.

    Node ids change with every run and restart, so nothing that decides a plan
    depends on them. A member whose node is away keeps its row for a while.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.keys: list[str] = []
        self.rows: dict[str, int] = {}
        self.histograms: Ints = np.zeros((0, options.num_classes or 1), dtype=np.int64)
        self.state = initial_state(*self.histograms.shape)
        self.noisy: set[str] = set()
        self.node_of: dict[str, NodeId] = {}
        self.key_of: dict[NodeId, str] = {}
        self.away_since: dict[str, int] = {}
        self._duplicates: dict[NodeId, str] = {}

    @property
    def now(self) -> int:
        """Return the number of the round that is to be planned next."""
        return self.state.round + 1

    def name(self, node_id: NodeId) -> str:
        """Return how messages refer to a node."""
        key = self.key_of.get(node_id)
        return f"node {node_id}" if key is None else f"node {node_id} (key {key!r})"

    def enrol(self, batch: Mapping[NodeId, Histogram]) -> dict[NodeId, str]:
        """Add or update these nodes. Return the ones refused, each with the cause."""
        refused = self._misfits(batch)
        accepted = {node_id: h for node_id, h in batch.items() if node_id not in refused}
        # Nodes that share a key are told apart by their counts, not by their ids.
        newcomers = [node_id for node_id in accepted if node_id not in self.key_of]
        for node_id in sorted(newcomers, key=lambda n: accepted[n].counts.tobytes()):
            self._bind(node_id, accepted[node_id].key)

        width = self.histograms.shape[1]
        for histogram in accepted.values():
            if histogram.counts[width:].any():
                width = int(np.flatnonzero(histogram.counts)[-1]) + 1
        new_keys = [self.key_of[n] for n in newcomers if self.key_of[n] not in self.rows]
        if width > self.histograms.shape[1]:
            counts = {self.name(node_id): h.counts for node_id, h in accepted.items()}
            if doubt := find_loner(counts, column_sums(self.histograms) > 0):
                logger.warning("KLDSelect: %s", doubt)
        if new_keys or width > self.histograms.shape[1]:
            self._rebuild(sorted([*self.keys, *new_keys], key=_natural_order), width)

        for node_id, histogram in accepted.items():
            key, row = self.key_of[node_id], histogram.counts[:width]
            self.histograms[self.rows[key]] = 0
            self.histograms[self.rows[key], : len(row)] = row
            (self.noisy.add if histogram.is_noisy else self.noisy.discard)(key)
        return refused

    def release(self, node_id: NodeId) -> None:
        """Mark the member that this node spoke for as away."""
        self._duplicates.pop(node_id, None)
        key = self.key_of.pop(node_id, None)
        if key is None:
            return
        del self.node_of[key]
        self.away_since[key] = self.now
        # A node that restarts is back before its old id is gone. It now gets its own row.
        heir = next((n for n, claimed in self._duplicates.items() if claimed == key), None)
        if heir is not None:
            stand_in = self.key_of[heir]
            counts = self.histograms[self.rows[stand_in]].copy()
            self.release(heir)
            self.enrol({heir: Histogram(key, counts, stand_in in self.noisy)})

    def num_with_data(self) -> int:
        """Return how many of the connected members could be picked."""
        return int(np.count_nonzero(row_sums(self.available(())) >= self._options.min_quota))

    def empty_nodes(self) -> list[NodeId]:
        """Return the connected members that hold nothing."""
        return [n for key, n in self.node_of.items() if not self.histograms[self.rows[key]].any()]

    def forget_the_long_gone(self) -> None:
        """Drop the members that have been away for more than ``forget_after`` rounds."""
        horizon = self.now - self._options.forget_after
        gone = {key for key, since in self.away_since.items() if since < horizon}
        if gone:
            self.away_since = {k: r for k, r in self.away_since.items() if k not in gone}
            self.noisy -= gone
            self._rebuild([k for k in self.keys if k not in gone], self.histograms.shape[1])

    def available(self, resting: Iterable[str]) -> Ints:
        """Return the histograms, with rows of zeros for members away or at rest."""
        rows = [self.rows[key] for key in itertools.chain(self.away_since, resting)]
        if not rows:
            return self.histograms
        table = self.histograms.copy()
        table[rows] = 0
        return table

    def skip_round(self) -> None:
        """Let a round pass without a cohort, so that rests still come to an end."""
        self.state = replace(self.state, round=self.now)

    def _misfits(self, batch: Mapping[NodeId, Histogram]) -> dict[NodeId, str]:
        width = self.histograms.shape[1]
        longer = {n: h.counts for n, h in batch.items() if len(h.counts) > width}
        if self._options.num_classes is not None:
            return {
                node_id: f"its histogram has {len(counts):,} classes, so labels up to "
                f"{len(counts) - 1}, but num_classes={width}"
                for node_id, counts in longer.items()
            }
        if not any(counts[width:].any() for counts in longer.values()):
            return {}
        return find_strays(
            {n: h.counts for n, h in batch.items()}, column_sums(self.histograms) > 0
        )

    def _bind(self, node_id: NodeId, claimed: str) -> None:
        key, copies = claimed, 1
        while key in self.node_of:
            copies += 1
            key = f"{claimed}#{copies}"
        if copies > 1:
            self._duplicates[node_id] = claimed
            logger.warning(
                "KLDSelect: nodes %s and %s have the same key %r. Both are kept, but "
                "give each its own kldselect-id in its node config",
                self.node_of[claimed],
                node_id,
                claimed,
            )
        self.node_of[key], self.key_of[node_id] = node_id, key
        self.away_since.pop(key, None)

    def _rebuild(self, keys: list[str], width: int) -> None:
        old_rows = np.array([self.rows.get(key, -1) for key in keys], dtype=np.int64)
        table = np.zeros((len(keys), width), dtype=np.int64)
        table[old_rows >= 0] = widen(self.histograms[old_rows[old_rows >= 0]], width)
        # Newcomers count as having waited one rotation: they are used soon, yet a
        # steady stream of them cannot starve the nodes that stay.
        rotation = len(self.node_of) // self._options.max_clients + 1
        self.state = realign(self.state, old_rows, width, max(0, self.state.round - rotation))
        self.keys, self.histograms = keys, table
        self.rows = {key: row for row, key in enumerate(keys)}


def _natural_order(key: str) -> tuple[int, str]:
    """Sort partition 9 before partition 10."""
    return len(key), key
