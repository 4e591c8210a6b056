import gzip
import io
import os
import pickle
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from flwr_datasets.utils import tested_datasets
from PIL import Image

from flwr_kldselect.sim.apps.models import build_model
from flwr_kldselect.sim.apps.training import as_tensors, augmented
from flwr_kldselect.sim.data import sources
from flwr_kldselect.sim.data.cache import load_data
from flwr_kldselect.sim.data.splits import load_split, split_histograms
from flwr_kldselect.sim.experiment import Experiment

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([0] * 4 + [1] * 4 + [0, 0, 1, 1])
PARTS = {"train": slice(0, 8), "test": slice(8, 12)}


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_parquet(folder):
    for name, rows in PARTS.items():
        columns = {
            "img": [{"bytes": png(i), "path": None} for i in IMAGES[rows]],
            "label": LABELS[rows],
        }
        table = datasets.Dataset.from_dict(columns).cast_column("img", datasets.Image())
        table.to_parquet(folder / f"{name}-00000-of-00001.parquet")


def write_batches(folder):
    (folder / "cifar-10-batches-py").mkdir()
    for name, rows in zip(("data_batch_1", "test_batch"), PARTS.values(), strict=True):
        batch = {
            "data": IMAGES[rows].transpose(0, 3, 1, 2).reshape(-1, 3072),
            "labels": LABELS[rows].tolist(),
        }
        (folder / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(batch, protocol=2))


def write_cifar_100(folder):
    (folder / "cifar-100-python").mkdir()
    for name, rows in PARTS.items():
        batch = {
            b"data": IMAGES[rows].transpose(0, 3, 1, 2).reshape(-1, 3072),
            b"fine_labels": LABELS[rows].tolist(),
            b"coarse_labels": (1 - LABELS[rows]).tolist(),
        }
        (folder / "cifar-100-python" / name).write_bytes(pickle.dumps(batch, protocol=2))


def write_class_folders(folder):
    folder.mkdir(exist_ok=True)
    (folder / "train.csv").write_text("file,label\n00.png,cat\n")
    for row, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        path = folder / ("train" if row < 8 else "test") / ["cat", "dog"][label] / f"{row:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(pixels))


def write_idx(folder):
    for prefix, rows in zip(("train", "t10k"), PARTS.values(), strict=True):
        for name, array in (("images-idx3", IMAGES[rows, ..., 0]), ("labels-idx1", LABELS[rows])):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content = gzip.compress(header + array.astype(np.uint8).tobytes())
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(content)


@pytest.mark.parametrize(
    "write", [write_parquet, write_batches, write_cifar_100, write_class_folders, write_idx]
)
def test_each_layout_gives_the_same_pixels(write, tmp_path):
    write(tmp_path)
    data = load_data(Experiment(data_dir=str(tmp_path)))
    assert (data.inputs == (IMAGES[..., :1] if write is write_idx else IMAGES)).all()
    assert (data.labels.tolist(), data.test.tolist()) == (LABELS.tolist(), [8, 9, 10, 11])
    images, _ = as_tensors(data, data.train, "cpu")
    assert images.mean(dim=(0, 2, 3)).numpy() == pytest.approx(0, abs=1e-4)
    assert images.std(dim=(0, 2, 3)).numpy() == pytest.approx(1, abs=1e-3)
    assert load_data(Experiment(data_dir=str(tmp_path), image_size=20)).inputs.shape[1:3] == (
        20,
        20,
    )


@pytest.mark.parametrize("names", [("training", "testing"), ("Train", "Test"), ("train", "val")])
def test_the_parts_may_have_other_usual_names_and_hidden_neighbours(tmp_path, names):
    write_class_folders(tmp_path)
    for old, new in zip(PARTS, names, strict=True):
        part = (tmp_path / old).rename(tmp_path / new)
        (part / ".ipynb_checkpoints").mkdir()
        (part / "cat" / "._00.png").write_bytes(b"not an image")
    data = load_data(Experiment(data_dir=str(tmp_path)))
    assert (data.labels.tolist(), data.test.tolist()) == (LABELS.tolist(), [8, 9, 10, 11])


def test_a_folder_named_train_does_not_pull_in_the_test_file(tmp_path):
    (tmp_path / "train_test_split").mkdir()
    write_parquet(tmp_path / "train_test_split")
    data = load_data(Experiment(data_dir=str(tmp_path)))
    assert (len(data.train), len(data.test)) == (8, 4)


def test_folders_that_are_no_classes_are_refused(tmp_path):
    def refused(folder, message):
        with pytest.raises(ValueError, match=message):
            load_data(Experiment(data_dir=str(folder)))

    folder = tmp_path / "set"
    write_class_folders(folder)
    refused(tmp_path, "each holds test and train")
    for name in PARTS:
        (folder / name).rename(folder / f"seg_{name}")
    refused(folder, r"\(seg_test, seg_train\) do not look like classes")
    for image in (folder / "seg_train" / "dog").iterdir():
        image.unlink()
    refused(folder / "seg_train", "dog holds no images")
    (folder / "seg_train" / "dog").rmdir()
    refused(folder / "seg_train", "only the class 'cat'")


def test_a_column_of_bare_pixels_is_refused(tmp_path):
    table = datasets.Dataset.from_dict({"image": [[1, 2], [3, 4]], "label": [0, 1]})
    table.to_parquet(tmp_path / "train.parquet")
    with pytest.raises(ValueError, match="'image' must hold encoded images"):
        load_data(Experiment(data_dir=str(tmp_path)))


def test_a_data_set_by_name(tmp_path):
    write_parquet(tmp_path)
    assert (load_data(Experiment(dataset=str(tmp_path))).inputs == IMAGES).all()
    with pytest.raises(ValueError, match=r"(?s)cannot download.*uoft-cs/cifar10.*--data"):
        load_data(Experiment())


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "mnist", "femnist"])
def test_bare_names_get_the_owner_that_flwr_datasets_knows(name, monkeypatch, tmp_path):
    columns = {"image": list(map(png, IMAGES)), "writer_id": list("ba" * 6), "hsf_id": [0] * 12}
    label = {"cifar100": "fine_label", "femnist": "character"}.get(name, "label")
    table, asked = datasets.Dataset.from_dict({**columns, label: LABELS}), []
    monkeypatch.setattr(datasets, "load_dataset", lambda n: asked.append(n) or {"train": table})
    [part] = sources.read_parts(Experiment(dataset=name, client_column="writer_id"))
    assert asked == [known for known in tested_datasets if known.endswith(f"/{name}")]
    assert (part.labels.tolist(), part.clients.numbers.tolist()) == (LABELS.tolist(), [1, 0] * 6)


def test_cifar_100_has_coarse_labels_and_runs_no_code(tmp_path):
    write_cifar_100(tmp_path)
    coarse = load_data(Experiment(data_dir=str(tmp_path), label_column="coarse_label"))
    assert coarse.labels.tolist() == (1 - LABELS).tolist()
    for content, message in ((os.getcwd, "holds arrays only"), ([1], "not a CIFAR batch")):
        (tmp_path / "cifar-100-python" / "test").write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match=message):
            load_data(Experiment(data_dir=str(tmp_path)))


def test_images_are_decoded_once_until_the_folder_changes(tmp_path, monkeypatch):
    write_class_folders(tmp_path)
    experiment = Experiment(data_dir=str(tmp_path))
    before = load_data(experiment).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(sources, "read_parts")
        assert load_data(replace(experiment, validation=2)).fingerprint == before
    (tmp_path / "train" / "cat" / "00.png").unlink()
    assert len(load_data(replace(experiment, validation=4)).train) == 3


def test_bad_folders_are_named(tmp_path):
    for folder, message in [
        (tmp_path / "nowhere", "does not exist"),
        (tmp_path, "holds no Parquet"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_data(Experiment(data_dir=str(folder)))
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(ValueError, match="holds arrays only"):
        load_data(Experiment(data_dir=str(tmp_path)))


def test_validation_is_cut_from_the_training_set():
    whole, tuning = (load_data(Experiment(dataset="digits", validation=n)) for n in (0, 200))
    assert sorted([*tuning.train, *tuning.test]) == whole.train.tolist()
    assert np.bincount(tuning.labels[tuning.test]) == pytest.approx(20, abs=1)


@pytest.mark.parametrize(
    ("settings", "most_classes"),
    [({"partition": "iid"}, 10), ({"partition": "shards", "shards": 1}, 2), ({"alpha": 0.01}, 3)],
)
def test_splits_deal_out_each_row_at_most_once(settings, most_classes):
    experiment = Experiment(dataset="digits", num_clients=20, **settings)
    rows, train = np.concatenate(load_split(experiment)), load_data(experiment).train
    assert len(set(rows)) == len(rows) > len(train) - 20
    assert set(rows) <= set(train)
    assert (
        1 <= np.median((split_histograms(experiment) > 0).sum(axis=1) + 0.5) <= most_classes + 0.5
    )


def test_the_long_tail_falls_geometrically():
    full, tail = (
        split_histograms(Experiment(dataset="digits", tail=t)).sum(axis=0) for t in (1, 0.05)
    )
    assert tail == pytest.approx(full * 0.05 ** (np.arange(10) / 9), abs=0.5)


@pytest.mark.parametrize("name", ["cnn", "cnn4", "resnet18", "mlp"])
def test_models_fit_the_data_and_keep_no_batch_statistics(name):
    experiment = Experiment(dataset="digits", image_size=16, model=name, device="cpu")
    model, data = build_model(experiment), load_data(experiment)
    assert model(as_tensors(data, data.train[:3], "cpu")[0]).shape == (3, 10)
    assert not list(model.buffers())


def test_augmenting_mirrors_and_shifts_each_image_by_itself():
    images = torch.zeros(400, 3, 9, 9)
    images[:, 1, 4, 2] = 1
    _, channels, rows, columns = augmented(images, np.random.default_rng(0)).nonzero().T.tolist()
    assert (set(channels), set(rows), set(columns)) == ({1}, set(range(2, 7)), set(range(9)))
