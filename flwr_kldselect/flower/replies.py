"""The one door for train and evaluate replies."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict

from flwr_kldselect import protocol
from flwr_kldselect.checks import brief, check_real
from flwr_kldselect.flower.arrays import NUMPY_STYPE, DecodedArray, check_model
from flwr_kldselect.log import one_line
from flwr_kldselect.server.channel import NodeId

_Record = TypeVar("_Record", ArrayRecord, MetricRecord)


@dataclass(frozen=True)
class Expectations:
    """What the wrapped strategy needs of a reply.

    ``model`` is what was sent, in NPY format by name, and None in evaluation.
    """

    weight_key: str
    model: Mapping[str, bytes] | None = None
    has_fixed_shapes: bool = True
    must_move: bool = False
    takes_views: bool = False
    metric_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class UsableReply:
    """A reply that passed. Only replies of one ``layout`` can be aggregated together."""

    message: Message
    metrics: MetricRecord
    weight: float
    histogram: protocol.Histogram | None
    layout: frozenset[str]


class LayoutVote:
    """Flower ends the run if replies differ in their keys, so the minority yields."""

    def __init__(self) -> None:
        self._usual: frozenset[str] = frozenset()

    def outvoted(self, layouts: Mapping[NodeId, frozenset[str]]) -> dict[NodeId, str]:
        """Return the nodes in the minority, each with the cause. A tie keeps the last winner."""
        votes, last = Counter(layouts.values()), self._usual
        self._usual = max(votes, key=lambda layout: (votes[layout], layout == last), default=last)
        return {
            node_id: f"its reply differs from the other nodes' in {brief(sorted(odd), 200)}"
            for node_id, layout in layouts.items()
            if (odd := layout ^ self._usual)
        }


class ReplyScreen:
    """Lets through only replies that can be aggregated together."""

    def __init__(self) -> None:
        self._sent: dict[NodeId, Metadata] = {}
        self._expectations = Expectations("")
        self._vote = LayoutVote()

    def expect(self, messages: Iterable[Message], expectations: Expectations) -> None:
        """Note the messages of an exchange. They get their ids when they are pushed."""
        self._sent = {message.metadata.dst_node_id: message.metadata for message in messages}
        self._expectations = expectations

    def screen(
        self, replies: Iterable[Message]
    ) -> tuple[dict[NodeId, UsableReply], dict[NodeId, str]]:
        """Return the usable replies in the messages' order, and each other node's fault."""
        received = self._match(replies)
        usable, causes = {}, {}
        for node_id in self._sent:
            try:
                usable[node_id] = _check(received.get(node_id), self._expectations)
            except ValueError as error:
                causes[node_id] = str(error)

        causes.update(self._vote.outvoted({n: reply.layout for n, reply in usable.items()}))
        return {n: reply for n, reply in usable.items() if n not in causes}, causes

    def _match(self, replies: Iterable[Message]) -> dict[NodeId, Message]:
        by_message_id = {m.message_id: n for n, m in self._sent.items() if m.message_id}
        received: dict[NodeId, Message] = {}
        for reply in replies:
            # The SuperLink's own errors do not have the node as their source.
            asked = reply.metadata.reply_to_message_id
            received.setdefault(by_message_id.get(asked, reply.metadata.src_node_id), reply)
        return received


def describe_error(reply: Message) -> str:
    """Return the cause that an error reply gives."""
    return f"error {reply.error.code}: {one_line(reply.error.reason or 'no reason given')}"


def check_weight(name: str, value: object, *, is_train: bool) -> float:
    """Return a reply's number of examples. Only evaluation may have had none."""
    weight = check_real(name, value, 0, protocol.MAX_QUOTA)
    if is_train and weight < 1:
        raise ValueError(f"{name} is {brief(value)}, so it trained on nothing")
    return int(weight) if weight.is_integer() else weight


def _check(reply: Message | None, expected: Expectations) -> UsableReply:
    if reply is None:
        raise ValueError("no reply before the timeout")
    if reply.has_error():
        raise ValueError(describe_error(reply))
    content, is_train = reply.content, expected.model is not None
    name, metrics = _only(content, MetricRecord)
    for key in (expected.weight_key, *expected.metric_keys):
        if key not in metrics:
            raise ValueError(f"its MetricRecord has no {key!r}")
    weight = check_weight(expected.weight_key, metrics[expected.weight_key], is_train=is_train)
    for key in expected.metric_keys:
        check_real(key, metrics[key])
    layout = {f"MetricRecord {name}"}
    for key, value in metrics.items():
        layout.add(f"{key}[{len(value)}]" if isinstance(value, list) else key)
        # In training, a NaN metric is no reason to lose a good update.
        if not is_train and isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"its metric {brief(key)} is {value}")

    histogram = None
    if is_train:
        layout |= _check_arrays(content, expected)
        if isinstance(record := content.get(protocol.RECORD), ConfigRecord):
            histogram = protocol.decode_histogram(record)
            del content[protocol.RECORD]
    return UsableReply(reply, metrics, weight, histogram, frozenset(layout))


def _check_arrays(content: RecordDict, expected: Expectations) -> set[str]:
    name, arrays = _only(content, ArrayRecord)
    for key, array in arrays.items():
        if array.stype != NUMPY_STYPE:
            raise ValueError(f"array {brief(key)} has the serialisation {brief(array.stype)}")
    update = {key: array.data for key, array in arrays.items()}
    views, layout = check_model(
        update,
        expected.model or {},
        has_fixed_shapes=expected.has_fixed_shapes,
        must_move=expected.must_move,
    )
    checked = content[name] = ArrayRecord()
    for key, view in views.items():
        checked[key] = DecodedArray(arrays[key], view) if expected.takes_views else arrays[key]
    return {f"ArrayRecord {name}", *layout}


def _only(content: RecordDict, kind: type[_Record]) -> tuple[str, _Record]:
    # RecordDict's views by type are rebuilt on every access, and slow.
    found = [(name, record) for name, record in content.items() if isinstance(record, kind)]
    if len(found) != 1:
        raise ValueError(f"expected one {kind.__name__}, found {len(found)}")
    return found[0]
