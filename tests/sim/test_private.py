"""The private step: its accounting, its mechanism under audit, and what enforces it."""

import copy
import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from federation import Federation, make_strategy, over_the_wire, run
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from processes import ROOT
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy.stats import beta
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flwr_kldselect import (
    FederationError,
    KLDSelect,
    OneStep,
    gradient_reply,
    label_source,
    legacy,
    protocol,
    secure_sum_mod,
)
from flwr_kldselect.cli.main import main
from flwr_kldselect.client.ledger import Ledger
from flwr_kldselect.client.node_config import NodeSettings
from flwr_kldselect.sim.local_grid import LocalGrid
from flwr_kldselect.torch import one_step

Y = torch.arange(1200) // 400
X = 2 * torch.eye(4)[Y] + torch.randn(1200, 4, generator=torch.Generator().manual_seed(0))


def settings(folder, node=0, epsilon=4.0, **more):
    return {
        "partition-id": node,
        "kldselect-epsilon": 1.0,
        "kldselect-num-classes": 3,
        "kldselect-noise-file": str(folder / f"{node}.json"),
        "kldselect-train-epsilon": epsilon,
        **more,
    }


def ledger_of(folder, node=0, **more):
    return NodeSettings.from_node_config(settings(folder, node, **more)).ledger


def nodes(folder, model, split=None, data=None, mods=(), handle=None, **options):
    split = np.arange(1200).reshape(6, -1) if split is None else split
    data, app = data or TensorDataset(X, Y), ClientApp(mods=list(mods))
    labels = label_source(app)(lambda context: Y[split[context.node_id - 2]])

    @app.train()
    def train(message, context):
        loader = DataLoader(torch.utils.data.Subset(data, split[context.node_id - 2]), 32)
        reply = (handle or one_step)(
            message, copy.deepcopy(model), loader, labels(context), **options
        )
        return over_the_wire(reply)

    grid = LocalGrid(app)
    for node in range(len(split)):
        grid.add_node(node + 2, settings(folder, node))
    return grid


def federate(grid, model, rounds, inner=None, **options):
    inner = inner or OneStep(fraction_evaluate=0.0)
    strategy = KLDSelect(inner, settle_time=0, wait_timeout=0.1, **options)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds)
    model = copy.deepcopy(model).eval()
    model.load_state_dict(result.arrays.to_torch_state_dict())
    return strategy, (model(X).argmax(dim=1) == Y).float().mean().item()


def ask(grid, model, counts, turns=1, **config):
    """Return the reply of the first node to an order that a server has made up."""
    quota = protocol.Quota(np.array(counts), np.zeros(len(counts), int), 0, 1, turns=turns)
    fields = {protocol.GRADIENT: "num-examples", **protocol.encode(quota), **config}
    content = RecordDict(
        {"arrays": ArrayRecord(model.state_dict()), "config": ConfigRecord(fields)}
    )
    return grid.deliver(Message(content, 2, "train"))


def flat(reply):
    assert reply.has_content(), reply.error.reason
    parts = reply.content[protocol.GRADIENT].to_numpy_ndarrays()
    return np.concatenate([p.ravel() for p in parts]) * reply.content["metrics"]["num-examples"]


@pytest.fixture
def no_noise(monkeypatch):
    book = Ledger.book
    monkeypatch.setattr(Ledger, "book", lambda *arguments: 1e-12 * book(*arguments))


@pytest.mark.parametrize("epsilon", [0.5, 7.0])
def test_a_second_accountant_finds_no_more_than_was_booked(epsilon, tmp_path):
    ledger, steps = (
        ledger_of(tmp_path, epsilon=epsilon),
        [(0.25, 9), (1.0, 5), (0.02, 40), (0.1, 1)],
    )
    mechanisms = [PoissonSubsampledGaussianMechanism(q, ledger.book(q, n)) for q, n in steps]
    other = PRVAccountant(mechanisms, 0.02, 1e-7, max_self_compositions=[1] * 4)
    _, estimate, most = other.compute_epsilon(1e-5, [1] * 4)
    assert ledger.spent() == pytest.approx(1 + epsilon, rel=1e-4)
    assert 0.6 * epsilon < estimate < most <= ledger.spent() - 1 <= epsilon
    assert ledger.is_spent()


def lower_bound(without, within, delta=1e-5):
    """Return the epsilon that two sets of scores show with 99.9% confidence, at a fixed bar."""
    count, false, true = len(within), np.sum(without > 0.5), np.sum(within > 0.5)
    most_false = beta.ppf(0.9995, false + 1, count - false)
    least_true = beta.ppf(0.0005, true, count - true + 1)
    return math.log(max(least_true - delta, 1e-9) / most_false)


@pytest.mark.parametrize("has_noise", [True, False])
def test_an_audit_with_a_planted_sample(has_noise, tmp_path, request):
    """The server asks for all the data and all the budget, and the sample's gradient is huge."""
    if not has_noise:
        request.getfixturevalue("no_noise")
    features, model = torch.zeros(1200, 1), nn.Linear(1, 3, bias=False)
    features[0], scores = 1e6, []
    nn.init.zeros_(model.weight)
    for split in ([np.arange(1, 5)], [np.arange(5)]):
        grid = nodes(tmp_path, model, split, TensorDataset(features, Y))
        grid.contexts[2].node_config.update(
            {"kldselect-train-epsilon": 1.0, "kldselect-epsilon": 0.1}
        )
        for _ in range(100):
            reply = ask(grid, model, [10**4, 0, 0])
            scores.append(flat(reply) @ [-2, 1, 1] / math.sqrt(6))
            for path in tmp_path.glob("*"):
                path.unlink()
    reported = reply.content[protocol.WORK_RECORD][protocol.EPSILON_SPENT]
    assert reported == pytest.approx(1.1, rel=1e-4)
    assert (lower_bound(*np.reshape(scores, (2, -1))) < reported) == has_noise


class Branching(nn.Linear):
    """It mixes a batch's samples, keeps a trace of them, and vmap cannot take it."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("trace", torch.zeros(4))

    def forward(self, inputs):
        self.trace += inputs.sum(dim=0)
        return super().forward(inputs + self.trace if inputs.sum() > 0 else inputs.flip(0))


@pytest.mark.parametrize("model", [nn.Linear(4, 3), Branching()], ids=["vmap", "loop"])
@pytest.mark.parametrize("odd", [1e30, math.nan, -50])
def test_one_sample_moves_the_sum_by_at_most_1(model, odd, tmp_path, no_noise):
    features, sums = X.clone(), []
    features[7] = odd
    for rows in (np.arange(40), np.delete(np.arange(40), 7)):
        grid = nodes(tmp_path, model, [rows], TensorDataset(features, Y))
        sums.append(flat(reply := ask(grid, model, [10**4, 0, 0], turns=9)))
        assert reply.content.array_records.keys() == {protocol.GRADIENT}
    assert np.linalg.norm(sums[0] - sums[1]) <= 1.0001 < np.linalg.norm(sums[1])


def test_the_sum_is_of_each_samples_own_gradient(tmp_path, no_noise):
    model, wanted = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), 0
    for x, y in zip(X[380:420], Y[380:420], strict=True):
        parts = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), [*model.parameters()])
        wanted += (one := torch.cat([part.ravel() for part in parts])) / (one.norm() + 0.01)
    reply = ask(nodes(tmp_path, model, [np.arange(380, 420)]), model, [10**4] * 3)
    np.testing.assert_allclose(flat(reply), wanted, atol=1e-4)


def test_the_draw_and_the_noise_are_as_booked_and_the_servers_seed_has_no_say(tmp_path):
    model, sizes = nn.Linear(4, 3), []
    model.register_parameter("unused", nn.Parameter(torch.zeros(20_000)))

    class Counted(TensorDataset):
        def __getitem__(self, row):
            sizes[-1] += 0.5  # a loss of the user's gets each sample twice
            return (X[row],)

    def loss(model, batch):
        return model(batch[0]).sum()

    grid = nodes(tmp_path, model, [np.arange(800)], Counted(X), loss=loss)
    for _ in range(8):
        sizes.append(0)
        reply = ask(grid, model, [100, 300, 50], turns=20)
    rate, noise, _ = json.loads((tmp_path / "0.json.ledger").read_text())["steps"][-1]
    assert rate == pytest.approx(450 / 800, rel=0.05)
    assert len(set(sizes)) > 1
    assert np.mean(sizes) == pytest.approx(100 + 400 * rate, rel=0.08)
    assert flat(reply)[15:].std() == pytest.approx(noise, rel=0.04)
    assert dict(reply.content["metrics"]) == {"num-examples": 450, protocol.NOISE: noise / 450}


def test_an_empty_node_replies_like_any_other(tmp_path):
    model = nn.Linear(4, 3)
    assert flat(ask(nodes(tmp_path, model, [np.arange(0)]), model, [3, 0, 0])).all()


def test_a_run_learns_and_spends_each_budget_by_its_end(tmp_path):
    model, log = nn.Linear(4, 3), tmp_path / "run.jsonl"
    strategy, accuracy = federate(nodes(tmp_path, model), model, 12, max_clients=3, log=log)
    assert accuracy > 0.75
    assert len(strategy.plans) == 12
    spent = [m.epsilon for r in strategy.plans.values() for m in r.outcomes if m.client == "0"]
    assert spent == sorted(spent)
    assert 1 < spent[0] < 4 < spent[-1] <= 5
    assert main(["report", str(log), "--out", str(tmp_path), "--no-plots"]) == 0
    row = next(csv.DictReader((tmp_path / "nodes.csv").read_text().splitlines()))
    assert float(row["epsilon"]) == pytest.approx(spent[-1])
    assert "Most epsilon spent" in (tmp_path / "report.md").read_text()


def test_a_spent_node_says_so_in_any_later_run_and_is_not_planned_for(tmp_path, warnings_logged):
    model = nn.Linear(4, 3)
    ledger_of(tmp_path).book(1.0, 1)
    assert protocol.BUDGET_SPENT in ask(nodes(tmp_path, model), model, [9, 0, 0]).error.reason
    strategy, _ = federate(nodes(tmp_path, model), model, 2)
    assert sorted(strategy.plans[1].clients) == list("12345")
    assert not warnings_logged("KLDSelect")
    with pytest.raises(FederationError, match=protocol.BUDGET_SPENT):
        federate(nodes(tmp_path, model), model, 2)
    assert not ledger_of(tmp_path, epsilon=5.0).is_spent()


def test_a_step_is_booked_before_its_reply_is_made(tmp_path):
    def handle(*arguments):
        one_step(*arguments)
        raise KeyError("a patient's name")

    grid = nodes(tmp_path, model := nn.Linear(4, 3), handle=handle)
    assert "patient" not in ask(grid, model, [200, 0, 0], turns=2).error.reason.splitlines()[-1]
    assert ledger_of(tmp_path).spent() > 3
    assert (tmp_path / "0.json.ledger").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("inputs", "secure_sum"), [(5, False), (4, True)], ids=["model", "no mod"])
def test_an_app_that_cannot_work_spends_nothing(inputs, secure_sum, tmp_path):
    model = nn.Linear(inputs, 3)
    with pytest.raises(FederationError):
        federate(nodes(tmp_path, model), model, 3, secure_sum=secure_sum)
    assert not list(tmp_path.glob("*.ledger"))


class Squeezing(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).squeeze()


def squeezing_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).squeeze(), batch[1])


@pytest.mark.parametrize(("kind", "loss"), [(Squeezing, None), (nn.Linear, squeezing_loss)])
def test_code_that_fails_on_a_batch_of_one_gives_the_same_step(kind, loss, tmp_path, no_noise):
    plain, model = nn.Linear(4, 3), kind(4, 3)
    model.load_state_dict(plain.state_dict())
    wanted = ask(nodes(tmp_path / "a", plain), plain, [10**4, 0, 0])
    found = ask(nodes(tmp_path / "b", model, loss=loss), model, [10**4, 0, 0])
    assert flat(found) == pytest.approx(flat(wanted), abs=1e-3)


def test_the_only_holder_of_a_class_lasts_to_the_end(tmp_path):
    split = [*np.arange(800).reshape(8, -1), np.arange(800, 900)]
    grid = nodes(tmp_path, model := nn.Linear(4, 3), split)
    for context in grid.contexts.values():
        context.node_config["kldselect-epsilon"] = 100.0
    strategy, _ = federate(grid, model, 20, max_clients=3, target="uniform")
    assert all("8" in plan.replied for plan in strategy.plans.values())


def test_a_spare_that_is_late_shows_what_it_has_spent(tmp_path):
    grid = nodes(tmp_path, model := nn.Linear(4, 3))
    pull, late = grid.pull_messages, []

    def pull_node_0_late(message_ids):
        replies = pull(message_ids)
        arrived = [r for r in late if r.metadata.reply_to_message_id in message_ids]
        late[:] = [r for r in replies if r.metadata.src_node_id == 2] or late
        return arrived + [r for r in replies if r.metadata.src_node_id != 2]

    grid.pull_messages = pull_node_0_late
    strategy, _ = federate(grid, model, 2, max_clients=3, spare_clients=3)
    *_, last = (m for plan in strategy.plans.values() for m in plan.outcomes if m.client == "0")
    assert last.status == "spare"
    assert 1 < last.epsilon < ledger_of(tmp_path).spent()


def test_nobody_waits_for_budgets_that_are_spent(tmp_path, caplog, warnings_logged):
    model = nn.Linear(4, 3)
    federate(nodes(tmp_path, model), model, 3, OneStep(num_rounds=2, fraction_evaluate=0.0))
    assert "is spent" in warnings_logged("round 3 is skipped")[0]
    assert "waiting up to" not in caplog.text


def test_the_stored_ledger_opens_and_a_damaged_one_stops_the_node(tmp_path):
    path = shutil.copy(ROOT / "tests/data/format-3/noise.json.ledger", tmp_path / "0.json.ledger")
    assert ledger_of(tmp_path).spent() == pytest.approx(3.210, abs=1e-3)
    for text in ("", '{"format": 2}', '{"format": 1, "order": 5, "steps": [[1, 1, -9]]}'):
        path.write_text(text)
        assert (
            "is damaged" in ask(nodes(tmp_path, model := nn.Linear(4, 3)), model, [9]).error.reason
        )
        assert path.read_text() == text


def plain_gradient(message, model, *_):
    return gradient_reply(message, {"bias": np.ones(3)}, 1.0, 5)


def with_weights(message, model, *arguments):
    reply = one_step(message, model, *arguments)
    reply.content["arrays"] = ArrayRecord(model.state_dict())
    return reply


@pytest.mark.parametrize("handle", [plain_gradient, with_weights])
def test_no_other_reply_leaves_the_node(handle, tmp_path):
    reply = ask(nodes(tmp_path, model := nn.Linear(4, 3), handle=handle), model, [9, 0, 0])
    assert "sends nothing but the reply of one_step" in reply.error.reason


def test_no_other_server_gets_anything(tmp_path):
    with pytest.raises(FederationError, match="sends nothing but"):
        run(make_strategy(), Federation([[50, 50, 0]], node_config=settings(tmp_path)), 1)
    grid, arrays = nodes(tmp_path, model := nn.Linear(4, 3)), ArrayRecord(model.state_dict())
    for strategy in (OneStep(num_rounds=1), FedAvg()):
        messages = strategy.configure_train(1, arrays, ConfigRecord(), grid)
        assert all(reply.has_error() for reply in grid.send_and_receive(messages))
    context = Context(1, 2, settings(tmp_path), RecordDict(), {})
    with pytest.raises(ValueError, match="needs one_step"):
        legacy.histogram_properties(protocol.encode(protocol.Query(None)), [0], context)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kldselect-train-epsilon": 0}, "must be at least 0.1"),
        ({"kldselect-train-delta": 1}, "must be at most 0.1"),
        ({"kldselect-send-time": True}, "would void"),
        ({"kldselect-train-eps": 1}, "Did you mean 'kldselect-train-epsilon'"),
    ],
)
def test_bad_settings_are_refused(changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        ledger_of(tmp_path, **changes)
    with pytest.raises(ValueError, match="needs all of these"):
        NodeSettings.from_node_config({"kldselect-train-epsilon": 1})


def test_batch_norm_needs_a_public_reference_and_then_learns(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
    with pytest.raises(FederationError, match="needs reference="):
        federate(nodes(tmp_path, model), model, 8)
    assert ledger_of(tmp_path).spent() == 1
    assert federate(nodes(tmp_path, model, reference=torch.randn(32, 4)), model, 10)[1] > 0.7


def test_it_works_beside_secure_sums_rounding_spares_and_exact_nodes(tmp_path):
    model = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 3))
    grid = nodes(tmp_path, model, mods=[secure_sum_mod])
    grid.contexts[2].node_config = {"partition-id": 0}
    strategy, accuracy = federate(grid, model, 6, secure_sum=True, max_clients=3, spare_clients=3)
    assert accuracy > 0.5
    assert {m.client for m in strategy.plans[6].outcomes if m.epsilon} == set("12345")
