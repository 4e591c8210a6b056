"""What ``start`` carries from round to round: the result so far, and the configs."""

import json
import logging
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Result

from flwr_kldselect.checks import first_mismatch
from flwr_kldselect.log import logger
from flwr_kldselect.server.snapshot import Snapshot, Snapshots


class Progress:
    """A run's ``Result``, whose arrays are the current model."""

    def __init__(self, arrays: ArrayRecord) -> None:
        self.result = Result(arrays=arrays)
        # Nodes that keep a layer to themselves make the model lose it in round 1.
        self._first_shapes = _shapes(arrays)
        # Each round's metrics are packed once, or saving would take longer in every round.
        self._unpacked: list[tuple[str, int]] = []
        self._packer, self._packed = zlib.compressobj(), bytearray()

    def note(self, history: str, server_round: int, metrics: MetricRecord | None) -> dict[str, Any]:
        """Add metrics to the ``Result``'s attribute of this name, log them and return a copy."""
        if metrics is None:
            return {}
        getattr(self.result, history)[server_round] = metrics
        self._unpacked.append((history, server_round))
        if own := {k: v for k, v in metrics.items() if not str(k).startswith("kldselect-")}:
            logger.info("\t└──> Metrics: %s", own)
        return dict(metrics)

    def mismatch(self, initial: ArrayRecord, *, by_shape: bool) -> tuple[str, str, str] | None:
        """Return where a model differs from this run's, both as it began and as it is."""
        first, latest = (
            first_mismatch(shapes, _shapes(initial), by_shape=by_shape)
            for shapes in (self._first_shapes, _shapes(self.result.arrays))
        )
        return latest and first

    def log_summary(self, tally: Mapping[str, int], seconds: float) -> None:
        """Close the log as Flower's own loop does, and say how the rounds went."""
        if not logger.isEnabledFor(logging.INFO):
            return
        counts = ", ".join(f"{tally.get(s, 0)} {s}" for s in ("trained", "skipped", "failed"))
        lines = ["", f"Strategy execution finished in {seconds:.2f}s", f"Rounds: {counts}", ""]
        lines += ["Final results:", "", *(f"\t{x}" for x in str(self.result).splitlines()), ""]
        for line in lines:
            logger.info("%s", line)

    def snapshots(self) -> Snapshots:
        """Return the model and the metrics so far."""
        for history, number in self._unpacked:
            line = json.dumps([history, number, _plain(getattr(self.result, history)[number])])
            self._packed += self._packer.compress(f"{line}\n".encode())
        self._unpacked.clear()
        metrics = np.frombuffer(self._packed + self._packer.copy().flush(), np.uint8)
        facts = {"first-shapes": self._first_shapes}
        return {
            "model": Snapshot(arrays={key: a.numpy() for key, a in self.result.arrays.items()}),
            "progress": Snapshot(facts, {"metrics": metrics}),
        }

    def restore(self, snapshots: Snapshots) -> None:
        """Give a new ``Progress`` what ``snapshots`` returned."""
        model, own = snapshots["model"].arrays, snapshots["progress"]
        self.result.arrays = ArrayRecord({key: Array(array) for key, array in model.items()})
        self._first_shapes = own.facts["first-shapes"] or _shapes(self.result.arrays)
        lines = zlib.decompress(own.arrays["metrics"].tobytes())
        self._packed += self._packer.compress(lines)
        for history, number, metrics in map(json.loads, lines.splitlines()):
            getattr(self.result, history)[number] = MetricRecord(metrics)


class Configs:
    """The train and evaluate configs, which the wrapped strategy may change in place."""

    def __init__(self, train: ConfigRecord | None, evaluate: ConfigRecord | None) -> None:
        self.train = ConfigRecord() if train is None else train
        self.evaluate = ConfigRecord() if evaluate is None else evaluate
        self._given = {name: _encoded(getattr(self, name)) for name in ("train", "evaluate")}

    def snapshot(self) -> Snapshot:
        """Return each changed key's value as it was given and as it is, with None for none."""
        changes = {}
        for name, given in self._given.items():
            now = _encoded(getattr(self, name))
            pairs = {key: [given.get(key), now.get(key)] for key in {**given, **now}}
            changes[name] = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        return Snapshot(changes)

    def restore(self, snapshot: Snapshot) -> None:
        """Make the changes again, but not to a key that the user has since set to a new value."""
        for name, changes in snapshot.facts.items():
            config, given = getattr(self, name), self._given[name]
            for key, (first, latest) in changes.items():
                if given.get(key) in (first, latest):
                    given[key] = first
                    if latest is None:
                        config.pop(key, None)
                    else:
                        config[key] = _convert(latest, dict, lambda v: bytes.fromhex(v["hex"]))


def _encoded(config: ConfigRecord) -> dict[str, Any]:
    return {key: _convert(v, bytes, lambda b: {"hex": b.hex()}) for key, v in config.items()}


def _convert(value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, list):
        return [_convert(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value


def _shapes(model: ArrayRecord) -> dict[str, tuple[int, ...]]:
    return {key: tuple(array.shape) for key, array in model.items()}


def _plain(metrics: Mapping[str, Any]) -> dict[str, object]:
    # An evaluate_fn may return a dict of NumPy numbers. What cannot be loaded is refused.
    values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
    return dict(MetricRecord(values))
