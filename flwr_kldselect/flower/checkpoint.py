"""The checkpoint file: a JSON header and plain arrays in one ``.npz``, with no pickle."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result

from flwr_kldselect.checks import first_mismatch
from flwr_kldselect.files import atomic_write
from flwr_kldselect.flower import inner_state
from flwr_kldselect.flower.compatibility import has_fixed_shapes
from flwr_kldselect.flower.inner import layers
from flwr_kldselect.flower.inner_state import Arrays
from flwr_kldselect.selection.options import SELECTORS
from flwr_kldselect.selection.state import SelectionState
from flwr_kldselect.server.coordinator import Coordinator
from flwr_kldselect.server.options import ServerOptions

_KIND = "flwr-kldselect checkpoint"
_FORMAT = 1
_HISTORIES = (
    "train_metrics_clientapp",
    "evaluate_metrics_clientapp",
    "evaluate_metrics_serverapp",
)
_PLAN_SETTINGS = (
    "max_clients",
    "min_clients",
    "kld_threshold",
    "seed",
    "min_keep",
    "client_budget",
    "round_budget",
    "min_quota",
    "num_classes",
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another run. The file is left as it was."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come. ``result.arrays`` is its model."""

    completed_rounds: int
    result: Result


def save(path: Path, coordinator: Coordinator, strategy: object, progress: Progress) -> None:
    """Write a checkpoint atomically."""
    roster = coordinator.roster
    groups: dict[str, Arrays] = {
        "model": {key: array.numpy() for key, array in progress.result.arrays.items()},
        "roster": {"histograms": roster.histograms},
        "selection": roster.state.to_arrays(),
        **inner_state.capture(strategy),
    }
    header = {
        "kind": _KIND,
        "format": _FORMAT,
        "completed-rounds": progress.completed_rounds,
        "settings": _settings(coordinator.options, strategy),
        "keys": roster.keys,
        "noisy": sorted(roster.noisy),
        "away-since": roster.away_since,
        "rests": coordinator.train_rests.records,
        "metrics": {
            name: {r: _plain(record) for r, record in getattr(progress.result, name).items()}
            for name in _HISTORIES
        },
        # Arrays are stored by position, since their names are the user's.
        "arrays": {group: list(arrays) for group, arrays in groups.items()},
    }
    members: dict[str, Any] = {
        f"{group}/{position}": array
        for group, arrays in groups.items()
        for position, array in enumerate(arrays.values())
    }
    with atomic_write(path) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **members)


def load(
    path: Path, coordinator: Coordinator, strategy: object, like: ArrayRecord | None
) -> Progress:
    """Restore a new coordinator and the wrapped strategy, or on any error neither."""
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                _check_header(path, header, _settings(coordinator.options, strategy))
                groups = {
                    group: {name: archive[f"{group}/{i}"] for i, name in enumerate(names)}
                    for group, names in header["arrays"].items()
                }
            state = SelectionState.from_arrays(groups["selection"])
            keys, histograms = header["keys"], groups["roster"]["histograms"]
            if not len(keys) == len(histograms) or histograms.shape != state.asked.shape:
                raise ValueError("its tables differ in size")
            away = {key: int(header["away-since"].get(key, state.round + 1)) for key in keys}
            rests = {key: (int(n), int(until)) for key, (n, until) in header["rests"].items()}
            noisy = set(header["noisy"])
            progress = Progress(int(header["completed-rounds"]), _result(header, groups["model"]))
        except CheckpointError:
            raise
        except Exception as error:  # zipfile, NumPy and JSON each have their own kinds
            raise CheckpointError(
                f"{path} is damaged, or is not a checkpoint ({type(error).__name__}: "
                f"{error}). It was left as it is"
            ) from error
    shapes = (
        {n: a.shape for n, a in m.items()} for m in (progress.result.arrays, like or ArrayRecord())
    )
    if like and (mismatch := first_mismatch(*shapes, by_shape=has_fixed_shapes(strategy))):
        name, saved, expected = mismatch
        raise CheckpointError(
            f"{path} is for another model: array {name!r} is {saved} there, and "
            f"{expected} in this run"
        )

    inner_state.restore(strategy, groups)
    roster = coordinator.roster
    roster.keys, roster.rows = keys, {key: row for row, key in enumerate(keys)}
    roster.histograms, roster.state = histograms, state
    roster.noisy, roster.away_since = noisy, away
    coordinator.train_rests.records = rests
    coordinator.gathering.returning = len(keys) - len(header["away-since"])
    return progress


def _plain(metrics: Mapping[str, Any]) -> dict[str, object]:
    # An evaluate_fn may return a dict of NumPy numbers. What cannot be loaded is refused.
    values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
    return dict(MetricRecord(values))


def _settings(options: ServerOptions, strategy: object) -> dict[str, object]:
    weights, oversampler = options.class_weights, options.oversampler
    kind = type(options.chooser)
    built_in = next((name for name, known in SELECTORS.items() if type(known) is kind), None)
    return {
        **{name: getattr(options, name) for name in _PLAN_SETTINGS},
        "selector": built_in or kind.__name__,
        "selector-settings": vars(options.chooser) if built_in else None,
        "target": options.target if weights is None else weights.tolist(),
        "oversampling": asdict(oversampler) if oversampler else None,
        "strategy": [type(layer).__name__ for layer in layers(strategy)],
    }


def _check_header(path: Path, header: dict[str, Any], settings: dict[str, object]) -> None:
    if header["kind"] != _KIND:
        raise ValueError(f"its kind is {header['kind']!r}")
    if header["format"] != _FORMAT:
        raise CheckpointError(
            f"{path} has format {header['format']}, and this release reads format "
            f"{_FORMAT}: upgrade flwr-kldselect"
        )
    # Settings that a later release adds are not in older files, and are not compared.
    for name, saved in header["settings"].items():
        now = settings[name]
        if isinstance(saved, dict) and isinstance(now, dict):
            now = {key: now[key] for key in saved}
        if now != saved:
            raise CheckpointError(
                f"{path} was saved with {name}={saved!r}, but this run has "
                f"{name}={now!r}. Restore the setting, or use another file"
            )


def _result(header: dict[str, Any], model: Arrays) -> Result:
    result = Result(arrays=ArrayRecord({key: Array(array) for key, array in model.items()}))
    for name in _HISTORIES:
        for server_round, metrics in header["metrics"][name].items():
            getattr(result, name)[int(server_round)] = MetricRecord(metrics)
    return result
