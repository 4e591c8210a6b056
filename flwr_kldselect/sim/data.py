"""Data sets, decoded once and then mapped into memory from a cache."""

import functools
import hashlib
import os
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flwr_kldselect.client.labels import as_class_numbers
from flwr_kldselect.files import atomic_write
from flwr_kldselect.selection.counts import Ints
from flwr_kldselect.sim.folders import visible_files
from flwr_kldselect.sim.settings import DataSettings
from flwr_kldselect.sim.sources import Pixels, read_parts

_TEST_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class ImageData:
    """All images in one array, with the rows to train on and to evaluate on."""

    images: Pixels
    labels: Ints
    train: Ints
    test: Ints
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]
    fingerprint: str

    @property
    def num_classes(self) -> int:
        return int(self.labels.max()) + 1


def cache_folder() -> Path:
    """Return where decoded data and splits are kept. It is safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flwr-kldselect"


def load_data(settings: DataSettings) -> ImageData:
    """Return the experiment's data. With ``validation``, the test set is not in it."""
    # Only this group is the key, so that all the runs of a sweep share one copy.
    return _load(DataSettings(**{f.name: getattr(settings, f.name) for f in fields(DataSettings)}))


@functools.lru_cache(maxsize=2)
def _load(source: DataSettings) -> ImageData:
    folder = cache_folder() / _source_key(source)
    if not (folder / "index.npz").exists():
        _fill_cache(source, folder)
    with np.load(folder / "index.npz") as index:
        labels, train, test = index["labels"], index["train"], index["test"]
        if source.validation:
            if source.validation >= len(train):
                raise ValueError(
                    f"validation={source.validation} leaves none of the {len(train)} "
                    "training images"
                )
            train, test = _hold_out(train, labels, source.validation / len(train))
        images = np.load(folder / "images.npy", mmap_mode="r")
        return ImageData(
            images,
            labels,
            train,
            test,
            index["mean"],
            index["deviation"],
            str(index["fingerprint"]),
        )


def _source_key(source: DataSettings) -> str:
    origin: object = source.dataset
    if source.data_dir:
        folder = Path(source.data_dir).expanduser().resolve()
        if not folder.is_dir():
            raise ValueError(f"the data folder {folder} does not exist")
        stats = ((path, path.stat()) for path in visible_files(folder))
        origin = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
    described = repr((origin, source.label_column, source.image_size))
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _fill_cache(source: DataSettings, folder: Path) -> None:
    parts = read_parts(source)
    images = np.ascontiguousarray(np.concatenate([part.images for part in parts]))
    given = np.concatenate([part.labels for part in parts])
    names = sorted(set(given.tolist())) if given.dtype.kind == "U" else None
    labels = as_class_numbers(given, names)
    if len(labels) != len(images):
        raise ValueError(f"the data has {len(images)} images, but {len(labels)} labels")
    if labels.min() == labels.max():
        raise ValueError(f"the data has only the class {given.item(0)!r}, and needs two or more")
    train, test = np.split(np.arange(len(labels)), [len(parts[0].labels)])
    if not len(test):
        train, test = _hold_out(train, labels, _TEST_SHARE)

    # A histogram of each channel gives exact moments with no large temporary array.
    values = np.arange(256)
    seen = np.zeros((images.shape[-1], 256))
    for rows in np.array_split(train, len(train) // 1000 + 1):
        seen += [np.bincount(c.ravel(), minlength=256) for c in np.moveaxis(images[rows], -1, 0)]
    shares = seen / seen.sum(axis=1, keepdims=True)
    mean = shares @ values
    deviation = np.sqrt(np.maximum(shares @ values**2 - mean**2, 1.0))

    digest = hashlib.sha256(images.data)
    digest.update(labels.astype("<i8").tobytes())
    with atomic_write(folder / "images.npy") as file:
        np.save(file, images)
    with atomic_write(folder / "index.npz") as file:  # last, as the mark of a full cache
        np.savez(
            file,
            labels=labels,
            train=train,
            test=test,
            mean=mean.astype(np.float32),
            deviation=deviation.astype(np.float32),
            fingerprint=digest.hexdigest()[:16],
        )


def _hold_out(rows: Ints, labels: Ints, share: float) -> tuple[Ints, Ints]:
    """Set the same share of each class aside, always the same rows."""
    rng = np.random.default_rng(0)
    held = []
    for label in np.unique(labels[rows]):
        members = rng.permutation(rows[labels[rows] == label])
        held.append(members[: round(share * len(members))])
    aside = np.sort(np.concatenate(held))
    if not len(aside):
        raise ValueError(f"{share:.2%} of {len(rows)} images is too few to evaluate on")
    return np.setdiff1d(rows, aside), aside
