"""``one_step`` on PyTorch models of many kinds, through real messages."""

import copy

import numpy as np
import pytest
import torch
from federation import over_the_wire
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

from flwr_kldselect import (
    FederationError,
    KLDSelect,
    OneStep,
    label_source,
    protocol,
    secure_sum_mod,
)
from flwr_kldselect.sim.local_grid import LocalGrid
from flwr_kldselect.torch import one_step

Y = torch.arange(90) // 30
_RNG = torch.Generator().manual_seed(0)
IMAGES = torch.randn(90, 3, 6, 6, generator=_RNG) + 0.5 * torch.eye(3)[Y, :, None, None]
ROWS = IMAGES.mean(dim=(2, 3)) * 3
TOKENS = torch.randint(5, (90, 4), generator=_RNG) + 5 * Y[:, None]
SPLIT = np.split(np.arange(90), [11, 30, 60])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def nodes(model, data, labels=Y, batch_size=7, mods=(), **options):
    """Return nodes that each build the model anew, as real ones do."""
    app = ClientApp(mods=list(mods))
    data = TensorDataset(data, Y) if isinstance(data, torch.Tensor) else data
    own_labels = label_source(app)(lambda context: labels[SPLIT[context.node_id - 2]])

    @app.train()
    def train(message, context):
        loader = DataLoader(Subset(data, SPLIT[context.node_id - 2].tolist()), batch_size)
        reply = one_step(message, copy.deepcopy(model), loader, own_labels(context), **options)
        return over_the_wire(reply)

    grid = LocalGrid(app)
    for node in range(len(SPLIT)):
        grid.add_node(node + 2, {"partition-id": node})
    return grid


def sent(model):
    state = model.state_dict()
    return ArrayRecord({n: t.float() if t.dtype == torch.bfloat16 else t for n, t in state.items()})


def replies(model, data, **options):
    grid, strategy = nodes(model, data, **options), OneStep(num_rounds=1)
    found = grid.send_and_receive(strategy.configure_train(1, sent(model), ConfigRecord(), grid))
    assert not [reply.error.reason for reply in found if reply.has_error()]
    return [reply.content for reply in found]


def pooled(model, data, **options):
    found = replies(model, data, **options)
    shares = [content["metrics"]["num-examples"] / 90 for content in found]
    parts = [content[protocol.GRADIENT].to_torch_state_dict() for content in found]
    return {n: sum(s * part[n] for s, part in zip(shares, parts, strict=True)) for n in parts[0]}


def assert_is_the_gradient(found, model, loss, **tolerance):
    named = {n: p for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    model.zero_grad()
    loss.backward()
    wanted = {n: 0 * p if p.grad is None else p.grad.to_dense() for n, p in named.items()}
    torch.testing.assert_close(found, wanted, check_dtype=False, **tolerance)


def train(model, data, rounds=12, **arguments):
    options = {
        key: arguments.pop(key) for key in ("loss", "reference", "labels") & arguments.keys()
    }
    strategy = KLDSelect(OneStep(fraction_evaluate=0.0), settle_time=0)
    result = strategy.start(nodes(model, data, **options), sent(model), rounds, **arguments)
    trained = copy.deepcopy(model).eval()
    trained.load_state_dict(result.arrays.to_torch_state_dict())
    return trained


def accuracy(model, inputs):
    return (model(inputs).argmax(dim=1) == Y).float().mean().item()


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def convnet(*middle):
    first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), *middle
    second = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8, affine=False), nn.ReLU()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def tied():
    model = mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[3].weight = model[1].weight
    return model


def with_unused():
    model = mlp()
    model.register_parameter("unused", nn.Parameter(torch.ones(2, 2)))
    return model


def bag(*middle, sparse=True):
    return nn.Sequential(nn.EmbeddingBag(20, 8, sparse=sparse), *middle, nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("build", "inputs"),
    [(mlp, ROWS), (frozen, ROWS), (tied, ROWS), (with_unused, ROWS), (bag, TOKENS)],
)
def test_the_pooled_gradient_is_the_centralised_one_of_what_is_trainable(build, inputs):
    model = build()
    assert_is_the_gradient(pooled(model, inputs), model, cross_entropy(model(inputs), Y))


def test_so_it_is_with_batch_norm_by_the_reference():
    model, reference = convnet(), torch.randn(16, 3, 6, 6)
    found, both = pooled(model, IMAGES, reference=reference), torch.cat([reference, IMAGES])
    for layer in model:
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(both[:16], (0, 2, 3), correction=0, keepdim=True)
            both = (both - mean) / (variance + layer.eps).sqrt()
            if layer.affine:
                both = both * layer.weight[:, None, None] + layer.bias[:, None, None]
        else:
            both = layer(both)
    assert_is_the_gradient(found, model, cross_entropy(both[16:], Y))


def test_under_noise_it_is_the_slope_of_the_loss_that_the_nodes_report():
    def loss_after(length):
        moved = copy.deepcopy(model)
        for name, parameter in moved.named_parameters():
            parameter.data += length * direction[name]
        metrics = [content["metrics"] for content in replies(moved, IMAGES.double())]
        return sum(one["train_loss"] * one["num-examples"] for one in metrics) / 90

    model = convnet().double()
    direction = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    slope = sum((g * direction[name]).sum() for name, g in pooled(model, IMAGES.double()).items())
    assert (loss_after(1e-6) - loss_after(-1e-6)) / 2e-6 == pytest.approx(slope.item(), rel=1e-4)


def test_no_statistic_depends_on_a_nodes_data_or_on_dropout():
    found = replies(convnet(nn.Dropout(0.5)), IMAGES)
    first, *others = (content[protocol.STATISTICS].to_torch_state_dict() for content in found)
    assert len(first) == 4
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("is_training", [True, False])
def test_statistics_that_a_model_brings_stay_frozen(is_training):
    model = convnet()
    model(IMAGES)
    found = pooled(model.train(is_training), IMAGES)
    assert torch.equal(train(model, IMAGES, 2)[1].running_var, model[1].running_var)
    assert_is_the_gradient(found, model, cross_entropy(model.eval()(IMAGES), Y))


def test_in_every_round_the_model_in_eval_mode_is_the_one_that_the_nodes_ran():
    model, losses, reported = convnet(), {}, {}

    def evaluate(number, arrays):
        shown = copy.deepcopy(model).eval()
        shown.load_state_dict(arrays.to_torch_state_dict())
        losses[number] = cross_entropy(shown(IMAGES), Y).item()

    def note(report):
        reported[report.server_round] = report.train_metrics["train_loss"]

    assert accuracy(train(model, IMAGES, evaluate_fn=evaluate, on_round=note), IMAGES) > 0.9
    del losses[0]
    assert losses == pytest.approx(reported, abs=1e-5)


def test_a_resume_with_batch_norm_is_bit_identical(tmp_path):
    model, path = convnet(), tmp_path / "run"
    train(model, IMAGES, 5, checkpoint=path, on_round=lambda report: report.server_round == 2)
    resumed, whole = train(model, IMAGES, 5, checkpoint=path), train(model, IMAGES, 5)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_under_secure_sums_it_takes_the_same_steps():
    model, strategy = (
        convnet(),
        KLDSelect(OneStep(fraction_evaluate=0), secure_sum=True, settle_time=0),
    )
    model[0].bias.requires_grad_(False)  # before BatchNorm, its gradient is only rounding
    model[3].bias.requires_grad_(False)
    masked = strategy.start(nodes(model, IMAGES, mods=[secure_sum_mod]), sent(model), 3).arrays
    plain = train(model, IMAGES, 3).state_dict()
    torch.testing.assert_close(masked.to_torch_state_dict(), plain, rtol=0, atol=1e-3)


class FromBytes(nn.Module):
    def forward(self, pixels):
        return pixels / 255


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: convnet(nn.Dropout(0.1)), IMAGES),
        (convnet, IMAGES.sigmoid()),
        (convnet, 255 * IMAGES.sigmoid()),
        (lambda: nn.Sequential(FromBytes(), convnet()), (255 * IMAGES.sigmoid()).byte()),
        (lambda: mlp(nn.BatchNorm1d(8)), ROWS),
        (lambda: bag(nn.BatchNorm1d(8)), TOKENS),
        (lambda: convnet().bfloat16(), IMAGES.bfloat16()),
        (lambda: mlp().half(), ROWS.half()),
    ],
)
def test_it_learns(build, inputs):
    assert accuracy(train(build(), inputs, 15), inputs) > 0.9


def test_what_is_frozen_unused_or_tied_stays_so():
    for build, name in ((frozen, "0.weight"), (with_unused, "unused")):
        model = build()
        assert torch.equal(train(model, ROWS, 3).get_parameter(name), model.get_parameter(name))
    strategy = KLDSelect(OneStep(fraction_evaluate=0.0), settle_time=0)
    arrays = strategy.start(nodes(model := tied(), ROWS), sent(model), 3).arrays
    np.testing.assert_array_equal(arrays["1.weight"].numpy(), arrays["3.weight"].numpy())
    table = train(model := bag(), TOKENS, 3)[0].weight
    assert (table == model[0].weight).all(dim=1).tolist() == [False] * 15 + [True] * 5


def test_bfloat16_is_summed_in_float32():
    model = mlp().bfloat16()
    found, wide = pooled(model, ROWS, batch_size=2), copy.deepcopy(model).float()
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    assert_is_the_gradient(found, wide, cross_entropy(wide(ROWS), Y), rtol=0, atol=0.005)


def test_a_buffer_that_training_changes_comes_back():
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    trained = train(model, ROWS, 20)
    assert torch.linalg.matrix_norm(trained[1].weight, 2).item() == pytest.approx(1, abs=0.05)


class TwoInputs(nn.Linear):
    def forward(self, rows, mask):
        return super().forward(rows * mask)


def test_dict_batches_and_a_loss_of_ones_own():
    model, mask = TwoInputs(3, 3), torch.rand(90, 3)
    found = pooled(model, StackDataset(rows=ROWS, mask=mask, labels=Y))
    assert_is_the_gradient(found, model, cross_entropy(model(ROWS, mask), Y))

    def loss(model, batch):
        return (model(batch["x"]) - batch["x"]).square().mean()

    found = pooled(model := mlp(), StackDataset(x=ROWS), loss=loss)
    assert_is_the_gradient(found, model, loss(model, {"x": ROWS}))


def test_no_batch_is_larger_than_the_loaders():
    model, sizes = mlp(), set()
    model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    replies(model, ROWS, batch_size=4)
    assert max(sizes) == 4


def test_the_users_model_keeps_its_mode_and_its_parameters():
    model, grid = convnet().eval(), nodes(mlp(), ROWS)
    parameters = list(model.parameters())
    message, *_ = OneStep(num_rounds=1).configure_train(1, sent(model), ConfigRecord(), grid)
    one_step(message, model, DataLoader(TensorDataset(IMAGES, Y), 32), Y)
    assert not any(module.training for module in model.modules())
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model[1].weight is parameters[2]


@pytest.mark.parametrize(
    ("build", "inputs", "options", "cause"),
    [
        (mlp, ROWS, {"labels": 2 - Y // 2}, "not the classes that the labels name"),
        (lambda: nn.Linear(3, 1), ROWS, {}, "a logit for each class"),
        (mlp, TensorDataset(ROWS, ROWS, Y), {}, "Pass loss="),
        (mlp, ROWS, {"loss": lambda model, batch: model(batch[0])}, "one number"),
        (convnet, 1e4 * IMAGES, {}, "or standardised inputs"),
        (convnet, IMAGES, {"loss": lambda m, b: m[1](m[0](b[0])).mean()}, "does not call model"),
        (convnet, IMAGES, {"loss": lambda m, b: m.train()(b[0]).mean()}, r"Do not call train\("),
        (lambda: mlp(nn.BatchNorm1d(8, track_running_stats=False)), ROWS, {}, "track_running"),
    ],
)
def test_a_misuse_ends_the_first_round_with_its_remedy(build, inputs, options, cause):
    with pytest.raises(FederationError, match=f"refused.*{cause}"):
        train(build(), inputs, **options)


WEIGHTS = torch.tensor([1.0, 2.0, 20.0])


def test_class_weights_are_not_cancelled_by_a_nodes_own_mean():
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1], WEIGHTS, reduction="none").mean()

    model, criterion = nn.Linear(3, 3), nn.CrossEntropyLoss(WEIGHTS)
    found = pooled(model, ROWS, loss=loss)["weight"]
    criterion(model(ROWS), Y).backward()
    torch.testing.assert_close(found, model.weight.grad * WEIGHTS[Y].mean())

    grid = nodes(model, ROWS, loss=lambda model, batch: criterion(model(batch[0]), batch[1]))
    with pytest.raises(FederationError, match='reduction="none"'):
        KLDSelect(OneStep(), settle_time=0).start(grid, sent(model), 1)


@pytest.mark.parametrize("top", [1, 16, 255])
def test_nodes_on_either_side_of_a_usual_range_have_one_reference(top):
    rows = top * 0.9 * torch.rand(90, 3)
    rows[:11, 0] = top * 1.07
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    variances = [c[protocol.STATISTICS]["1.running_var"].numpy() for c in replies(model, rows)]
    assert all((one == variances[0]).all() for one in variances)
