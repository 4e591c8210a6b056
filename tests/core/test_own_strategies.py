"""A strategy of the user's own does under KLDSelect what it does alone."""

import numpy as np
import pytest
from federation import Federation, initial_model, make_strategy, one_class_each, play, run
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flwr_kldselect import label_source
from flwr_kldselect.sim.local_grid import LocalGrid


def model(**sizes):
    return ArrayRecord({name: Array(np.zeros(size)) for name, size in sizes.items()})


def values(arrays):
    return {name: array.numpy().tolist() for name, array in arrays.items()}


def federation(edit=lambda k, content: None):
    """Return four nodes that add 1 to every array that they get, and then edit the reply."""
    app = ClientApp()
    label_source(app)(lambda context: [0, 1])

    @app.train()
    def train(message, context):
        content = RecordDict({"metrics": MetricRecord({"num-examples": 2})})
        for name, record in message.content.array_records.items():
            content[name] = ArrayRecord({k: Array(a.numpy() + 1) for k, a in record.items()})
        edit(context.node_config["partition-id"], content)
        return Message(content, reply_to=message)

    grid = LocalGrid(app)
    for k in range(4):
        grid.add_node(2 + k, {"partition-id": k})
    return grid


class Halving(FedAvg):
    def __init__(self):
        super().__init__()
        self.seen = []

    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = config.get("lr", 1.0) / 2
        config["notes"] = [*config.get("notes", []), bytes([server_round])]
        self.seen.append((config["lr"], config["notes"]))
        return super().configure_train(server_round, arrays, config, grid)

    def configure_evaluate(self, server_round, arrays, config, grid):
        config["count"] = config.get("count", 0) + 1
        self.seen.append(config["count"])
        return super().configure_evaluate(server_round, arrays, config, grid)


@pytest.mark.parametrize("config", [None, {}, {"lr": 8.0}])
def test_changes_to_the_configs_last_even_across_resumes(config, tmp_path):
    def start(strategy, rounds, **arguments):
        given = None if config is None else ConfigRecord(dict(config))
        run(strategy, Federation(one_class_each(4)), rounds, train_config=given, **arguments)

    start(alone := Halving(), 6)
    wrapped = Halving()
    for rounds in (2, 4, 6):
        start(make_strategy(wrapped), rounds, checkpoint=tmp_path / "run.npz")
    assert wrapped.seen == alone.seen


def test_a_value_that_the_user_changes_for_the_resume_wins(tmp_path):
    inner, grid = Halving(), Federation(one_class_each(4))
    for rounds, rate in ((1, 8.0), (2, 1.0)):
        arguments = {"train_config": ConfigRecord({"lr": rate}), "checkpoint": tmp_path / "c"}
        run(make_strategy(inner), grid, rounds, **arguments)
    assert [seen[0] for seen in inner.seen[::2]] == [4, 0.5]


class HeadOnly(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.whole = arrays
        part = ArrayRecord({"w": arrays["w"]}) if server_round > 1 else arrays
        return super().configure_train(server_round, part, config, grid)

    def aggregate_train(self, server_round, replies):
        part, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord({**self.whole, **part}), metrics


class ControlVariates(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        messages[0].content["control"] = model(c=5)
        return messages

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        for reply in replies:
            assert values(reply.content.pop("control")) == {"c": [1] * 5}
            assert reply.content.pop("norms")["c"] == 2
        return super().aggregate_train(server_round, replies)


def keep_private(k, content):
    content["arrays"].pop("bn", None)


def add_norms(k, content):
    content["norms"] = MetricRecord({"c": 2})


@pytest.mark.parametrize(
    ("inner", "edit"),
    [
        (FedAvg, keep_private),
        (HeadOnly, keep_private),
        (HeadOnly, lambda k, content: None),
        (ControlVariates, add_norms),
    ],
)
def test_parts_of_the_model_and_further_records_pass(inner, edit, tmp_path, warnings_logged):
    alone = inner(fraction_evaluate=0.0).start(federation(edit), model(w=3, bn=2), 3)
    for rounds in (2, 3):
        strategy = make_strategy(inner(fraction_evaluate=0.0))
        result = strategy.start(
            federation(edit), model(w=3, bn=2), rounds, checkpoint=tmp_path / "c"
        )
    assert values(result.arrays) == values(alone.arrays)
    assert not warnings_logged("set aside")


class Padding(FedAvg):
    """Adds up updates of any length, with or without metrics."""

    def aggregate_train(self, server_round, replies):
        self.errors = sum(reply.has_error() for reply in replies)
        parts = [reply.content["arrays"]["w"].numpy() for reply in replies if reply.has_content()]
        total = sum(np.pad(part, (0, 4 - len(part))) for part in parts)
        return ArrayRecord({"w": Array(total)}), None


@pytest.mark.parametrize(
    "metrics", [{"num-examples": 2}, {"num-examples": 0}, {"weight": 0.5}, None]
)
def test_its_own_aggregation_gets_the_replies_that_it_would_get_alone(metrics, warnings_logged):
    def edit(k, content):
        assert k != 0, "out of memory"
        content["arrays"] = ArrayRecord({"w": Array(np.ones(k + 1, ["f2", "i4", "f8"][k - 1]))})
        content["metrics"] = MetricRecord(metrics and dict(metrics))
        if metrics is None:
            del content["metrics"]

    alone, strategy = Padding(fraction_evaluate=0.0), make_strategy(Padding(fraction_evaluate=0.0))
    for inner in (alone, strategy):
        assert values(inner.start(federation(edit), model(w=4), 1).arrays) == {"w": [3, 3, 2, 1]}
    assert strategy.strategy.errors == alone.errors == 1
    assert len(warnings_logged("set aside")) == 1
    assert not strategy.plans[1].verified  # nobody knows how it weights them


class Saving(FedAvg):
    calls = 0

    def aggregate_train(self, server_round, replies):
        self.calls += 1
        self.latest, metrics = super().aggregate_train(server_round, replies)
        return self.latest, metrics


@pytest.mark.parametrize(
    ("odd", "lost_rounds"),
    [(model(w=5), 1), (model(v=3), 1), (ArrayRecord({"w": Array(np.full(3, np.nan))}), 0)],
)
def test_one_odd_node_cannot_stop_or_ruin_a_subclass_that_passes_replies_on(odd, lost_rounds):
    """It is called once a round, so it costs a round to learn that it cannot take a misfit."""
    strategy = make_strategy(Saving(fraction_evaluate=0.0))
    grid = federation(lambda k, content: k or content.update({"arrays": odd}))
    result = strategy.start(grid, model(w=3), 5)
    assert values(result.arrays) == {"w": pytest.approx([5 - lost_rounds] * 3)}
    assert strategy.strategy.calls == 5
    assert sorted(strategy.plans[1].replied) == ["1", "2", "3"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"strategy": "cosine", "discounts": [0.9, 0.5]},
        {"strategy": FedAvg, "discounts": {2: 0}},
        {"state_dict": {"w": 1}, "load_state_dict": True},
        {"server_opt": "adam", "train_loss_key": "mine", "num_malicious_nodes": None},
        {"fraction_fit": None, "min_fit_clients": "auto", "min_evaluate_clients": [3]},
    ],
)
def test_its_attributes_may_have_any_name(attributes, tmp_path):
    for rounds in (1, 2):
        inner = Saving(fraction_evaluate=0.0)
        vars(inner).update(attributes)
        strategy = make_strategy(inner)
        result = strategy.start(federation(), model(w=1), rounds, checkpoint=tmp_path / "run")
    assert values(result.arrays) == {"w": [2]}
    assert len(strategy.plans[2].replied) == 4
    assert {name: getattr(inner, name) for name in attributes} == attributes


def test_a_round_for_which_it_writes_no_message_is_skipped():
    class EveryOther(FedAvg):
        def configure_train(self, server_round, *arguments):
            return super().configure_train(server_round, *arguments) if server_round % 2 else []

    strategy = make_strategy(EveryOther(fraction_evaluate=0.0))
    assert values(strategy.start(federation(), model(w=1), 4).arrays) == {"w": [2]}
    assert list(strategy.plans) == [1, 3]


@pytest.mark.parametrize("seats", [1, 4])
def test_nodes_that_drop_a_layer_by_mistake_cannot_take_it_from_the_model(seats):
    grid = federation(lambda k, content: k != 0 and keep_private(k, content))
    strategy = make_strategy(max_clients=seats, selector="paper" if seats == 1 else "balanced")
    assert set(strategy.start(grid, model(w=3, bn=2), 8).arrays) == {"w", "bn"}


@pytest.mark.parametrize("alone_in", [1, 2])
def test_a_lone_reply_cannot_shrink_the_model_of_a_subclass_or_after_a_resume(alone_in, tmp_path):
    for number in (1, 2, 3):

        def edit(k, content, number=number):
            assert k == 0 or number != alone_in, "dropout"
            if k == 0:
                keep_private(k, content)

        inner = Halving()
        inner.fraction_evaluate = 0.0
        arguments = {"checkpoint": tmp_path / "c", "on_round": lambda _: True}
        result = make_strategy(inner).start(federation(edit), model(w=3, bn=2), 3, **arguments)
    assert values(result.arrays) == {"w": [2] * 3, "bn": [2] * 2}


def test_a_further_record_may_differ_between_nodes():
    class Prototypes(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.classes = {name for reply in replies for name in reply.content.pop("prototypes")}
            return super().aggregate_train(server_round, replies)

    strategy = make_strategy(Prototypes(fraction_evaluate=0.0))
    grid = federation(lambda k, content: content.update({"prototypes": model(**{f"c{k}": 2})}))
    strategy.start(grid, model(w=3), 1)
    assert strategy.strategy.classes == {"c0", "c1", "c2", "c3"}


def test_an_overridden_start_is_refused_but_a_loop_of_ones_own_is_not():
    strategy = make_strategy(type("Logging", (FedAvg,), {"start": lambda *_: None})())
    grid = Federation(one_class_each(4))
    with pytest.raises(TypeError, match=r"Logging overrides start.*on_round"):
        run(strategy, grid, 1)
    assert not grid.exchanges
    assert play(strategy, grid, 1)[1]["0"].numpy().sum() == pytest.approx(1)


@pytest.mark.skipif(not hasattr(Grid, "get_nodes"), reason="older Flower has no get_nodes")
def test_the_view_of_the_grid_has_the_cohorts_true_details():
    class Detailed(Federation):
        def get_nodes(self):
            return [type(n)(node_id=n.node_id, status="online") for n in super().get_nodes()]

    class Curious(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.seen = {node.node_id: node.status for node in grid.get_nodes()}
            return super().configure_train(server_round, arrays, config, grid)

    strategy = make_strategy(Curious())
    run(strategy, Detailed(one_class_each(8)), 1)
    assert strategy.strategy.seen == dict.fromkeys(strategy.plans[1].node_ids, "online")


def test_messages_live_as_long_as_alone_so_that_no_clock_expires_them():
    lives = set()

    def note(message, context, call_next):
        if not message.metadata.message_type.startswith("query"):
            lives.add((message.metadata.message_type, message.metadata.ttl))
        return call_next(message, context)

    run(make_strategy(FedAvg()), Federation(one_class_each(2), mods=[note]), 1, timeout=20)
    assert lives == {("train", 43200), ("evaluate", 43200)}


def test_a_reply_to_an_earlier_round_is_left_out():
    grid, strategy, arrays = Federation(one_class_each(4)), make_strategy(), initial_model()
    stale = []
    for number in (1, 2):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        replies = grid.send_and_receive(messages)
        arrays, _ = strategy.aggregate_train(number, stale + replies[1:])
        stale = replies
    assert arrays["0"].numpy().sum() == pytest.approx(2)
    assert [member.status for member in strategy.plans[2].outcomes].count("silent") == 1
