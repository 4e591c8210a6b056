import numpy as np
import pytest
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_kldselect import ServerMuon
from flwr_kldselect.sim.local_grid import LocalGrid


def federation(change):
    """Return three nodes of unequal weight, which answer with change(arrays, round)."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays = message.content["arrays"].to_numpy_ndarrays()
        changed = change(arrays, message.content["config"]["server-round"])
        if changed is None:
            return Message(Error(0, "no update"), reply_to=message)
        metrics = MetricRecord({"num-examples": context.node_id**2})
        content = RecordDict({"arrays": ArrayRecord(changed), "metrics": metrics})
        return Message(content, reply_to=message)

    grid = LocalGrid(app)
    for node_id in (2, 3, 4):
        grid.add_node(node_id, {})
    return grid


def trained(arrays, change, rounds=1, **options):
    defaults = {"num_rounds": rounds, "weight_decay": 0, "fraction_evaluate": 0.0}
    strategy = ServerMuon(**{**defaults, **options})
    result = strategy.start(federation(change), ArrayRecord(arrays), rounds)
    return result.arrays.to_numpy_ndarrays()


def adding(*changes):
    return lambda arrays, server_round: [arrays[0] + changes[server_round - 1]]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    ("shape", "rows"),
    [((4, 9), 4), ((9, 4), 9), ((8, 3, 5, 5), 8), ((5, 5, 3, 8), 75), ((1, 4, 9), 4)],
    ids=["wide", "tall", "PyTorch kernel", "Keras kernel", "batch of one"],
)
def test_a_step_is_the_nearest_orthogonal_matrix(shape, rows, scale):
    change = scale * np.random.default_rng(1).normal(size=shape)
    [step] = trained([np.zeros(shape)], adding(change))
    left, _, right = np.linalg.svd(change.reshape(rows, -1), full_matrices=False)
    np.testing.assert_allclose(step, 0.1 * (left @ right).reshape(shape), atol=1e-5)


def test_directions_without_signal_stay_still():
    change = np.outer([1, 2, 0], [3, 0, 4, 0])
    [step] = trained([np.zeros((3, 4))], adding(change))
    np.testing.assert_allclose(step, 0.1 * change / np.linalg.norm(change), atol=1e-6)


@pytest.mark.parametrize(("second", "direction"), [(-1.7, 1), (-1.9, -1)])
def test_the_momentum_looks_ahead(second, direction):
    # Round 2 follows 0.128 * first + 0.36 * second, at half the rate.
    [model] = trained([np.zeros((2, 2))], adding(5 * np.eye(2), second * np.eye(2)), rounds=2)
    np.testing.assert_allclose(model, (0.1 + 0.05 * direction) * np.eye(2), atol=1e-6)


def test_the_rate_falls_linearly_and_then_holds(warnings_logged):
    [model] = trained([np.zeros((2, 2))], adding(*[np.eye(2)] * 6), rounds=6, num_rounds=4)
    assert model[0, 0] == pytest.approx(0.1 * (4 + 3 + 2 + 1 + 1 + 1) / 4)
    assert len(warnings_logged("past num_rounds=4")) == 1


def test_weight_decay_scales_with_the_rate():
    [model] = trained([4 * np.eye(2)], adding(np.eye(2)), weight_decay=0.5)
    assert model[0, 0] == pytest.approx(4 - 0.1 * 0.5 * 4 + 0.1)


def test_only_trained_layers_take_a_step():
    frozen = np.random.default_rng(0).normal(size=(5, 5))
    mask = np.triu(np.full((3, 3), -np.inf, np.float32), 1)
    averaged = [np.ones(3), np.ones((1, 3, 1)), np.array(7), np.ones((2, 2), np.int64)]

    def change(arrays, _):
        layer, kept, masked, *others = arrays
        moved = [np.asarray(array + 2) for array in others]
        return [layer + np.eye(2, dtype=np.float32), kept.astype(np.float32), masked, *moved]

    arrays = [np.zeros((2, 2), np.float32), frozen, mask, *averaged]
    layer, kept, masked, *others = trained(arrays, change, weight_decay=0.5)
    assert (layer.dtype, layer[0, 0]) == (np.float32, pytest.approx(0.1))
    assert (kept.tolist(), masked.tolist()) == (frozen.tolist(), mask.tolist())
    for found, before in zip(others, averaged, strict=True):
        np.testing.assert_allclose(found, before + 2)


def test_a_round_without_updates_keeps_the_model():
    def change(arrays, server_round):
        return [arrays[0] + np.eye(2)] if server_round == 1 else None

    [model] = trained([np.zeros((2, 2))], change, rounds=2)
    assert model[0, 0] == pytest.approx(0.1)


def test_a_second_run_starts_without_momentum():
    strategy = ServerMuon(num_rounds=1, fraction_evaluate=0.0)
    for size in (100, -1):
        grid = federation(adding(size * np.eye(2)))
        result = strategy.start(grid, ArrayRecord([np.zeros((2, 2))]), 1)
    assert result.arrays["0"].numpy()[0, 0] == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("arrays", "found"), [([np.zeros((2, 3))], r"\(2, 3\)"), ([], "missing")], ids=["shape", "none"]
)
def test_updates_of_another_model_are_refused(arrays, found):
    with pytest.raises(ValueError, match=rf"'0' is \(2, 2\) in the updates, and {found}"):
        trained(arrays, lambda *_: [np.ones((2, 2))])


@pytest.mark.parametrize(
    "option",
    [{"num_rounds": 0}, {"learning_rate": 0}, {"momentum": 1}, {"weight_decay": 11}],
    ids=str,
)
def test_a_bad_setting_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ServerMuon(**{"num_rounds": 10, **option})
