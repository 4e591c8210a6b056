"""Reading image data sets from where users have them."""

import gzip
import io
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flwr_kldselect.checks import brief, check_choice
from flwr_kldselect.sim import folders
from flwr_kldselect.sim.settings import DataSettings

_HUB_NAMES = {"cifar10": "uoft-cs/cifar10"}
_LABEL_COLUMNS = ("label", "labels", "fine_label")

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Part:
    """Images (count x height x width x channels), and labels as numbers or names."""

    images: Pixels
    labels: NDArray[Any]


def read_parts(source: DataSettings) -> list[Part]:
    """Return the training part, then the test part if the source has one."""
    if source.data_dir:
        parts = _from_folder(Path(source.data_dir).expanduser(), source)
    elif source.dataset == "digits":
        parts = _digits()
    else:
        parts = _from_hub(source)
    if size := source.image_size:
        parts = [Part(_resized(part.images, size), part.labels) for part in parts]
    if all((part.images == part.images[..., :1]).all() for part in parts):
        parts = [Part(part.images[..., :1], part.labels) for part in parts]
    return parts


def _digits() -> list[Part]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return [Part((digits.images * 15).astype(np.uint8)[..., None], digits.target)]


def _from_hub(source: DataSettings) -> list[Part]:
    import datasets

    name = _HUB_NAMES.get(source.dataset, source.dataset)
    try:
        loaded = datasets.load_dataset(name)
    except Exception as error:  # the hub client raises many kinds
        raise ValueError(
            f"cannot download the data set {name!r} ({error}). Check the name, or "
            "give a folder with --data or data-dir"
        ) from error
    test = [loaded[split] for split in folders.TEST_NAMES if split in loaded][:1]
    return _from_tables([loaded[check_choice("split", "train", loaded)], *test], source)


def _from_folder(folder: Path, source: DataSettings) -> list[Part]:
    files = folders.visible_files(folder)
    if parquet := [path for path in files if path.suffix == ".parquet"]:
        return _from_parquet(folder, parquet, source)
    if batches := [
        path for path in files if path.name.startswith("data_batch_") and not path.suffix
    ]:
        return [_cifar_batches(batches), _cifar_batches([batches[0].with_name("test_batch")])]
    if idx := [path for path in files if path.name.startswith("train-images-idx3-ubyte")]:
        return [_idx_pair(idx[0], prefix) for prefix in ("train", "t10k")]
    return _from_class_folders(folder, source.image_size)


def _from_parquet(folder: Path, files: list[Path], source: DataSettings) -> list[Part]:
    import datasets
    import pyarrow.parquet

    groups = folders.parquet_parts(folder, files)
    tables = [
        datasets.Dataset(pyarrow.parquet.read_table(group, partitioning=None)) for group in groups
    ]
    return _from_tables(tables, source)


def _from_tables(tables: list[Any], source: DataSettings) -> list[Part]:
    import datasets

    features = tables[0].features
    images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    images += [name for name in ("img", "image") if name in features]
    if not images:
        raise ValueError(f"the data set has no image column, only: {', '.join(features)}")
    labels = [name for name in _LABEL_COLUMNS if name in features]
    labels += [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    label = check_choice("label-column", source.label_column or next(iter(labels), ""), features)

    def decoded(table: Any) -> Iterator[Image.Image]:
        for chunk in table.data.column(images[0]).chunks:
            for cell in chunk.to_pylist():
                if not isinstance(cell, bytes | dict):
                    raise ValueError(
                        f"the column {images[0]!r} must hold encoded images, such as PNG, "
                        f"but has {brief(cell)}"
                    )
                source = {"bytes": cell} if isinstance(cell, bytes) else cell
                yield Image.open(io.BytesIO(source["bytes"]) if source["bytes"] else source["path"])

    return _decode([(decoded(t), t[label][:]) for t in tables], source.image_size)


def _from_class_folders(folder: Path, size: int) -> list[Part]:
    from torchvision.datasets.folder import is_image_file, pil_loader

    parts: list[tuple[Iterable[Image.Image], list[Any]]] = []
    for root in folders.image_parts(folder):
        by_class = {
            name: [path for path in folders.visible_files(root / name) if is_image_file(path.name)]
            for name in folders.class_names(root)
        }
        if not any(by_class.values()):
            raise ValueError(
                f"{root} holds no Parquet files, CIFAR-10 batches, IDX files, or folder "
                "of images for each class"
            )
        if empty := [name for name, paths in by_class.items() if not paths]:
            raise ValueError(f"the class folder {root / empty[0]} holds no images")
        images = map(pil_loader, [path for paths in by_class.values() for path in paths])
        parts.append((images, [name for name, paths in by_class.items() for _ in paths]))
    return _decode(parts, size)


def _decode(parts: list[tuple[Iterable[Image.Image], list[Any]]], size: int) -> list[Part]:
    """Bring all images to one size: the given one, or else the first image's."""
    shape = (size, size) if size else None
    decoded = []
    for images, labels in parts:
        rows = []
        for image in images:
            shape = shape or image.size
            rows.append(np.asarray(image.convert("RGB").resize(shape)))
        decoded.append(Part(np.stack(rows), np.asarray(labels)))
    return decoded


def _resized(images: Pixels, size: int) -> Pixels:
    if images.shape[1:3] == (size, size):
        return images
    pictures = (Image.fromarray(i[..., 0] if i.shape[-1] == 1 else i) for i in images)
    return _decode([(pictures, [])], size)[0].images


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10's batches are pickles. This one can build arrays and nothing else."""

    _ALLOWED = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")

    def find_class(self, module: str, name: str) -> Any:
        if (module.split(".")[0] == "numpy" and name in self._ALLOWED) or (module, name) == (
            "_codecs",
            "encode",
        ):
            return super().find_class(module, name)
        raise ValueError(
            f"a CIFAR-10 batch holds arrays only, but this one asks for {module}.{name}"
        )


def _cifar_batches(paths: list[Path]) -> Part:
    images, labels = [], []
    for path in paths:
        try:
            batch = _ArrayUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
            images.append(batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            labels += list(batch["labels"])
        except (pickle.UnpicklingError, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is not a CIFAR-10 batch: {error}") from None
    return Part(np.concatenate(images), np.array(labels))


def _idx_pair(train_images: Path, prefix: str) -> Part:
    name = train_images.name.replace("train", prefix)
    images = _idx(train_images.with_name(name))
    return Part(
        images[..., None], _idx(train_images.with_name(name.replace("images-idx3", "labels-idx1")))
    )


def _idx(path: Path) -> Pixels:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (EOFError, IndexError, ValueError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole IDX file: {error}") from None
