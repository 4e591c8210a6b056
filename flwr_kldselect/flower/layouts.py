"""Which replies fit together. Flower ends the run if a round's replies do not."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from flwr_kldselect.checks import brief
from flwr_kldselect.server.outcome import Failure, NodeId
from flwr_kldselect.server.snapshot import Snapshot


@dataclass(frozen=True)
class Layout:
    """A reply's form.

    ``deviations`` are the arrays in which it differs from the model that its node was
    sent, and ``traits`` all else that must be the same on every node.
    """

    traits: frozenset[str] = frozenset()
    deviations: frozenset[str] = frozenset()

    def __or__(self, other: Self) -> "Layout":
        return Layout(self.traits | other.traits, self.deviations | other.deviations)


class LayoutVote:
    """Lets the commonest layout through. A tie keeps the last winner."""

    def __init__(self) -> None:
        self._usual: Layout | None = None
        self._has_seen_whole_model = False

    def outvoted(
        self, layouts: Mapping[NodeId, Layout], asked: int, *, guards_model: bool
    ) -> dict[NodeId, Failure]:
        """Return the nodes that must yield.

        Flower's own aggregations would lose for good an array that the replies lack. So with
        ``guards_model``, it takes two nodes to change the model's form, and once any node has
        returned the whole model, all must.
        """
        self._has_seen_whole_model |= any(not layout.deviations for layout in layouts.values())
        votes, last = Counter(layouts.values()), self._usual
        for layout in [layout for layout in votes if layout.deviations and guards_model]:
            if self._has_seen_whole_model or (layout != last and votes[layout] < min(2, asked)):
                del votes[layout]
        self._usual = max(
            votes, key=lambda v: (votes[v], v == last, not v.deviations), default=last
        )
        usual = self._usual if votes and self._usual else Layout()
        return {
            node_id: Failure(_difference(layout, usual))
            for node_id, layout in layouts.items()
            if layout != usual
        }

    def snapshot(self) -> Snapshot:
        """Return what earlier rounds have shown."""
        usual = self._usual and [sorted(self._usual.traits), sorted(self._usual.deviations)]
        return Snapshot({"usual": usual, "has-seen-whole-model": self._has_seen_whole_model})

    def restore(self, snapshot: Snapshot) -> None:
        """Take back what ``snapshot`` gave."""
        usual = snapshot.facts["usual"]
        self._usual = usual and Layout(*map(frozenset, usual))
        self._has_seen_whole_model = snapshot.facts["has-seen-whole-model"]


def _difference(layout: Layout, usual: Layout) -> str:
    if layout.deviations and not usual.deviations:
        return f"its arrays differ from the model's in {brief(sorted(layout.deviations), 200)}"
    odd = (layout.traits ^ usual.traits) | (layout.deviations ^ usual.deviations)
    return f"its reply differs from the other nodes' in {brief(sorted(odd), 200)}"
