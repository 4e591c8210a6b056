"""The waits for nodes and histograms, each with a deadline."""

import math
import time
from collections import deque

from flwr_kldselect.log import logger
from flwr_kldselect.server.census import Census
from flwr_kldselect.server.channel import Answer, Channel, NodeId
from flwr_kldselect.server.options import ServerOptions
from flwr_kldselect.server.roster import Roster

# Seconds without progress before stragglers are left to join a later round.
_PATIENCE = 30.0
# Seconds of retries before the pre-round gives up. Failures there are mostly bugs.
_FIRST_RETRIES = 10.0
# Nodes go on registering while the first queries are out.
_PASSES = 3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class FederationError(RuntimeError):
    """Too few nodes connected, or gave a usable histogram or update, for the run to begin."""


class Gathering:
    """Drives the census until enough nodes are enrolled.

    Attributes
    ----------
    returning : int
        How many nodes the checkpoint had, and the pre-round should wait a while for.
    """

    def __init__(
        self, census: Census, roster: Roster, options: ServerOptions, channel: Channel
    ) -> None:
        self._census = census
        self._roster = roster
        self._options = options
        self._channel = channel
        self.returning = 0

    def await_cohort(self, patience: float = math.inf) -> bool:
        """Wait until ``min_clients`` nodes have data, asking the others again and again."""
        needed, limit = self._options.min_clients, self._census.limit(self._options.wait_timeout)
        if self._roster.num_with_data() >= needed:
            return True
        limit = min(limit, patience)
        logger.info(
            "KLDSelect: waiting up to %g s for %d nodes with data, found %d",
            limit,
            needed,
            self._roster.num_with_data(),
        )
        began, next_retry = time.monotonic(), 0.0
        while (waited := time.monotonic() - began) < limit:
            self._census.look()
            if waited >= next_retry:
                next_retry = 2 * waited + 1
                self._census.retry_all()
            self._census.absorb(self._collect(self._census.due(None), self._roster.num_with_data()))
            if self._roster.num_with_data() >= needed:
                return True
            _pause(waited)
        return False

    def run_pre_round(self) -> None:
        """Wait for the nodes and their histograms, or raise ``FederationError``."""
        options, roster = self._options, self._roster
        # A run that could have gone on with fewer nodes can also be resumed with them.
        is_resumed = roster.now > 1
        needed = max(1 if is_resumed else options.min_available_nodes, options.min_clients)
        began = time.monotonic()
        self._await_registration(needed, began, is_settling=False)
        # The first queries are out while late nodes register. All are enrolled together,
        # so that stray labels stand out.
        answers = self._collect(self._census.due(None))
        for _ in range(_PASSES):
            self._await_registration(needed, began, is_settling=True)
            late = [node_id for node_id in self._census.due(None) if node_id not in answers]
            if not late:
                break
            answers |= self._collect(late, len(answers))
        self._census.absorb(
            {n: answer for n, answer in answers.items() if n in self._census.connected}
        )
        advice = self._channel.advice(self._census.last_cause)
        if not self.await_cohort(0 if advice else _FIRST_RETRIES):
            cause = self._census.last_cause or "the other histograms are all zero"
            raise FederationError(
                f"expected histograms from {len(self._census.connected)} nodes, and needed at "
                f"least {options.min_clients} with data, but found {roster.num_with_data()}. "
                f"The last failure: {cause}{advice}"
            )
        found, expected = len(roster.node_of), max(len(self._census.connected), self.returning)
        if found < expected:
            logger.warning(
                "KLDSelect: expected histograms from %d nodes, but found %d. The others "
                "join when they answer",
                expected,
                found,
            )
        if is_resumed and any(key == str(n) for n, key in roster.key_of.items()):
            logger.warning(
                "KLDSelect: nodes without kldselect-id or partition-id in their node "
                "config lose their history when their node id changes"
            )

    def _await_registration(self, needed: int, began: float, *, is_settling: bool) -> None:
        """Wait until enough nodes are connected, and if asked, until no more are coming."""
        limit = self._census.limit(self._options.wait_timeout)
        if len(self._census.connected) < needed:
            found = len(self._census.connected)
            logger.info(
                "KLDSelect: waiting up to %g s for %d nodes, found %d", limit, needed, found
            )
        while True:
            self._census.look()
            found, now = len(self._census.connected), time.monotonic()
            quiet = max(self._options.settle_time, _PATIENCE if found < self.returning else 0)
            is_over = now - began >= limit
            if found >= needed and (
                is_over or not is_settling or now - self._census.grew_at >= quiet
            ):
                return
            if is_over:
                raise FederationError(
                    f"expected {needed} nodes, but found {found} after {limit:g} s. Start more "
                    "nodes, lower min_available_nodes and min_clients, or raise wait_timeout"
                )
            _pause(now - began)

    def _collect(self, node_ids: list[NodeId], usable: int = 0) -> dict[NodeId, Answer]:
        """Query these nodes and wait. Stragglers are left once enough answers are in."""
        queue = deque(node_ids)
        window = self._channel.window or len(queue)
        answers: dict[NodeId, Answer] = {}
        last_progress = time.monotonic()
        while queue or self._census.pending:
            quiet = time.monotonic() - last_progress
            is_stalled = quiet >= _PATIENCE and usable >= self._options.min_clients
            if is_stalled and not queue:
                break
            room = window if is_stalled else window - len(self._census.pending)
            if queue and room > 0:
                self._census.send([queue.popleft() for _ in range(min(room, len(queue)))])
                last_progress = time.monotonic()
            if arrived := self._census.receive():
                answers.update(arrived)
                usable += sum(not isinstance(answer, str) for answer in arrived.values())
                last_progress = time.monotonic()
            if self._census.pending:
                _pause(time.monotonic() - last_progress)
        return answers


def _pause(waited: float) -> None:
    """Poll less often the longer that nothing happens."""
    time.sleep(min(max(waited / 5, _SHORTEST_PAUSE), _LONGEST_PAUSE))
