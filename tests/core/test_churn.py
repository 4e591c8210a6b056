import io
import json
import pickle

import numpy as np
import pytest
from federation import (
    GONE,
    QUERY,
    SILENT,
    Federation,
    at,
    first_array,
    initial_model,
    make_strategy,
    one_class_each,
    rounds_with,
    run,
)
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flwr_kldselect import label_source
from flwr_kldselect.sim.local_grid import LocalGrid


def test_newcomers_are_queried_in_bounded_numbers_and_used():
    grid, strategy, queried = Federation(one_class_each(4)), make_strategy(max_queries=5), []

    def after_round(number):
        queried.append(grid.sent[QUERY].total())
        for partition in range(4, 16) if number == 1 else ():
            grid.join(partition, one_class_each(16)[partition])

    run(strategy, grid, 10, after_round)
    assert queried[1:6] == [4, 9, 14, 16, 16]
    assert set(grid.sent["train"]) == set(range(16))


def test_a_silent_newcomer_does_not_hold_up_training():
    grid = Federation(one_class_each(4))
    grid.faults[9, QUERY] = SILENT
    # Waiting for it even once would outlast the test suite.
    strategy = make_strategy(FedAvg(), query_timeout=3600)
    run(strategy, grid, 100, at({1: lambda: grid.join(9, [5])}))
    assert grid.sent[QUERY][9] == 1
    assert not grid.sent["train"][9]
    assert not grid.sent["evaluate"][9]


def test_a_node_silent_in_the_pre_round_joins_once_it_answers(warnings_logged):
    grid, strategy = Federation(one_class_each(4)), make_strategy()
    grid.faults[3, QUERY] = SILENT
    run(strategy, grid, 5, at({1: grid.faults.clear}))
    assert warnings_logged("expected histograms from 4 nodes, but found 3")
    assert rounds_with(strategy, 3) == [2, 3, 4, 5]


@pytest.mark.parametrize(("fault", "cause"), [(SILENT, "no reply"), (GONE, "error 5")])
def test_a_failing_node_rests_longer_each_time_with_one_warning(fault, cause, warnings_logged):
    grid, strategy = Federation(one_class_each(8)), make_strategy(max_clients=8)
    grid.faults[0, "train"] = fault
    run(strategy, grid, 60, at({20: grid.faults.clear}))
    assert rounds_with(strategy, 0) == [1, 2, 3, 5, 16, *range(49, 61)]
    [warning] = warnings_logged("set aside")
    assert f"node {grid.node_ids[0]} (key '0')" in warning
    assert cause in warning


def test_failing_evaluation_costs_a_node_only_its_evaluation():
    grid = Federation(one_class_each(4))
    grid.faults[0, "evaluate"] = SILENT
    run(make_strategy(FedAvg()), grid, 20)
    assert (grid.sent["evaluate"][0], grid.sent["train"][0]) == (5, 20)


def test_dropouts_show_in_the_realised_kld():
    grid = Federation(one_class_each(4))
    grid.faults[0, "train"] = grid.faults[1, "train"] = SILENT
    metrics = run(make_strategy(), grid, 1).train_metrics_clientapp[1]
    assert (metrics["kldselect-kld"], metrics["kldselect-replies"]) == (0, 2)
    assert metrics["kldselect-realised-kld"] == pytest.approx(np.log(2))


def test_a_round_without_a_usable_reply_keeps_the_model_and_wastes_no_more(warnings_logged):
    grid = Federation(one_class_each(4))
    silence = {(partition, "train"): SILENT for partition in range(4)}
    events = at({1: lambda: grid.faults.update(silence), 2: grid.faults.clear})
    result = run(make_strategy(), grid, 3, events)
    assert first_array(result) == pytest.approx([0.5] * 4)
    assert [m["kldselect-replies"] for m in result.train_metrics_clientapp.values()] == [4, 0, 4]
    assert warnings_logged("expected 4 updates, found none")


def test_an_empty_node_does_not_end_the_wait_for_nodes_with_data():
    class Returning(Federation):
        looks = 0

        def get_node_ids(self):
            self.looks += 0 not in self.node_ids
            if self.looks == 5:
                self.join(0, [5, 5])
            return super().get_node_ids()

    grid, strategy = Returning([[5, 5], [0, 0]]), make_strategy(wait_timeout=60)
    run(strategy, grid, 2, at({1: lambda: grid.leave(0)}))
    assert rounds_with(strategy, 0) == [1, 2]


def test_a_needed_node_is_asked_again_in_the_pre_round():
    grid, strategy = Federation(one_class_each(4)), make_strategy(min_clients=4, wait_timeout=60)
    grid.faults[0, QUERY] = lambda content: (content.clear(), grid.faults.clear())
    run(strategy, grid, 1)
    assert (grid.sent[QUERY][0], len(strategy.plans[1].replied)) == (2, 4)


def test_a_node_that_restarts_before_its_old_id_is_gone_gets_its_key_back():
    grid, strategy = Federation(one_class_each(4)), make_strategy(max_clients=5)
    old_id = grid.node_ids[0]
    run(
        strategy, grid, 3, at({1: lambda: grid.join(0, [25]), 2: lambda: grid.contexts.pop(old_id)})
    )
    assert "0#2" in strategy.plans[2].clients
    assert sorted(strategy.plans[3].replied) == ["0", "1", "2", "3"]
    assert strategy.plans[3].quotas.sum() == 85


@pytest.mark.parametrize("has_name", [True, False])
def test_a_restarted_node_counts_once(has_name, tmp_path):
    app = ClientApp()
    label_source(app)(lambda context: [context.node_config["class"]] * 30)
    metrics = {"metrics": MetricRecord({"num-examples": 30})}
    app.train()(lambda m, _: Message(RecordDict({**m.content, **metrics}), reply_to=m))
    grid, strategy = LocalGrid(app), make_strategy()

    def join(node_id, label):
        grid.add_node(node_id, {"class": label, **({"partition-id": label} if has_name else {})})

    join(10, 0), join(11, 1)
    events = at({1: lambda: join(12, 1), 3: lambda: grid.contexts.pop(11)})
    run(strategy, grid, 5, events, log=tmp_path / "log", checkpoint=tmp_path / "c")
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    last = [line["federation"] for line in lines if "federation" in line][-1]
    assert (last["nodes"], last["class_samples"]) == (2, [30, 30])
    (resumed := make_strategy()).load_checkpoint(tmp_path / "c")
    for each in (strategy, resumed):
        assert each.logit_offsets("federation") == pytest.approx(each.logit_offsets("uniform"))


def test_a_node_whose_data_is_gone_is_corrected():
    grid, strategy = Federation(one_class_each(4)), make_strategy()
    run(strategy, grid, 12, at({1: lambda: grid.hold(0, [0])}))
    assert rounds_with(strategy, 0) == [1, 2]


def test_an_emptied_federation_is_waited_for_with_a_deadline(warnings_logged):
    grid, strategy = Federation([[5, 5]]), make_strategy(FedAvg())
    run(strategy, grid, 3, at({1: lambda: grid.leave(0), 2: lambda: grid.join(0, [5, 5])}))
    assert list(strategy.plans) == [1, 3]
    assert warnings_logged("expected at least 1 nodes with data for the target, but found 0")


@pytest.mark.parametrize(("away", "offset"), [(3, 40), (8, 0)])
def test_a_node_that_comes_back_soon_keeps_its_history(away, offset):
    grid, strategy = Federation(one_class_each(4)), make_strategy(forget_after=5)
    run(strategy, grid, 2 + away, at({2: lambda: grid.leave(0)}))
    assert rounds_with(strategy, 0) == [1, 2]
    grid.join(0, [20])
    messages = strategy.configure_train(3 + away, initial_model(), ConfigRecord(), grid)
    [message] = [m for m in messages if m.metadata.dst_node_id == grid.node_ids[0]]
    assert message.content["config"]["kldselect-offsets"][0] == offset


def test_a_node_that_comes_back_has_waited_meanwhile():
    grid, strategy = Federation([[5, 5]] * 6), make_strategy(max_clients=1)
    run(strategy, grid, 21, at({6: lambda: grid.leave(0), 20: lambda: grid.join(0, [5, 5])}))
    assert strategy.plans[21].clients == ("0",)


def test_a_class_whose_last_holder_left_is_reported(warnings_logged):
    grid, strategy = Federation(one_class_each(4)), make_strategy()
    run(strategy, grid, 4, at({1: lambda: grid.leave(2)}))
    assert len(warnings_logged("no available node holds class 2")) == 1
    assert (strategy.plans[4].absent_classes, strategy.plans[4].kld) == ((2,), 0)


def test_changed_data_is_trained_on_and_corrected_without_a_query():
    grid, strategy = Federation([[20, 0], [0, 20]]), make_strategy()
    run(strategy, grid, 3, at({1: lambda: grid.hold(1, [8, 0, 12])}))
    assert (len(strategy.plans[2].replied), strategy.plans[2].kld) == (2, 0)
    assert strategy.plans[2].realised_kld == pytest.approx(np.log(2))
    assert strategy.plans[3].quotas.sum(axis=0).tolist() == [28, 0, 12]
    assert grid.sent[QUERY].total() == 2


def test_a_refresh_finds_data_on_a_node_that_had_none():
    grid, strategy = Federation([[20, 0], [0, 0]]), make_strategy(refresh_every=3)
    run(strategy, grid, 7, at({1: lambda: grid.hold(1, [0, 20])}))
    assert rounds_with(strategy, 1) == [4, 5, 6, 7]
    assert grid.sent[QUERY] == {0: 3, 1: 3}


def test_memory_stays_flat_under_churn():
    grid, sizes = Federation(one_class_each(20)), []
    # Silent queries end at once, or their number would depend on the machine's speed.
    strategy = make_strategy(keep_plans=10, forget_after=10, query_timeout=1e-9)

    def after_round(number):
        for partition in (2 * number, 2 * number + 1):
            grid.leave(partition)
            grid.join(partition + 20, one_class_each(4)[partition % 4])
        grid.faults = {(2 * number + 21, QUERY): SILENT, (2 * number + 12, "train"): GONE}
        if number in (270, 540):
            file = io.BytesIO()
            pickler = pickle.Pickler(file)
            pickler.persistent_id = lambda thing: "grid" if thing is grid else None
            pickler.dump(strategy)
            sizes.append(file.tell())

    run(strategy, grid, 540, after_round)
    assert sizes[1] < 1.05 * sizes[0]


def test_a_second_start_forgets_the_first_runs_open_queries():
    class Strict(Federation):
        def pull_messages(self, message_ids):
            assert set(message_ids) <= set(self._replies)  # as Flower's simulation grid insists
            return super().pull_messages(message_ids)

    grid, strategy = Federation(one_class_each(4)), make_strategy(query_timeout=3600)
    grid.faults[9, QUERY] = SILENT
    run(strategy, grid, 2, at({1: lambda: grid.join(9, [5])}))
    assert first_array(run(strategy, Strict(one_class_each(4), id_seed=1), 1)).sum() == 1
