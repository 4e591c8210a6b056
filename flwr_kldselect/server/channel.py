"""How the census reaches nodes, whichever of Flower's APIs is in use."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from flwr_kldselect.protocol import Fields
from flwr_kldselect.server.outcome import Failure, NodeId

# A reply's fields, or why there are none.
Answer = Mapping[str, object] | Failure


class Channel(Protocol):
    """Histogram queries that do not block."""

    @property
    def window(self) -> int | None:
        """Return the most queries to have in flight in the pre-round, if any limit."""

    def node_ids(self) -> list[NodeId]:
        """Return the nodes that are connected now."""

    def send(self, node_ids: list[NodeId], query: Fields, timeout: float) -> None:
        """Send the query to these nodes."""

    def receive(self) -> dict[NodeId, Answer]:
        """Return the answers that have arrived since the last call."""

    def abandon(self, node_ids: Iterable[NodeId]) -> None:
        """Stop looking for these nodes' answers."""

    def advice(self, cause: str) -> str:
        """Return the lines to add to the client, if ``cause`` shows that it lacks them."""
