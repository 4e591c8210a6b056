"""A metric that some nodes lack is taken over the others, and costs no node its say."""

import numpy as np
import pytest
from federation import GONE, SILENT, Federation, make_strategy, run
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import (
    aggregate_metricrecords,
    validate_message_reply_consistency,
)

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["train", "evaluate"])
def aggregated(request):
    """Return a function of three nodes' metrics, whose weights are 10, 30 and 60."""

    def aggregate(*nodes, aggregate_fn=None):
        grid, step = Federation([[10], [30], [60]]), request.param
        for k, own in enumerate(nodes):
            grid.faults[k, step] = lambda content, k=k, own=own: content["metrics"].update(
                {"accuracy": float(k == 2), **own}
            )
        strategy = make_strategy(FedAvg(**{f"{step}_metrics_aggr_fn": aggregate_fn}))
        return getattr(run(strategy, grid, 1), f"{step}_metrics_clientapp")[1]

    return aggregate


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([{"m": 1.0}, {"m": 0.0}, {"m": NAN}], 0.25),
        ([{"m": 1.0}, {"m": 0.0}, {"m": INF}], 0.25),
        ([{"m": 1}, {"m": 0}, {}], 0.25),
        ([{"m": 1.0}, {"m": 0.0}, {"m": [5.0, 5.0]}], 0.25),
        ([{"m": [1.0, NAN]}, {"m": [0.0, 1.0]}, {"m": [NAN, 4.0]}], [0.25, 3]),
        ([{"m": [1]}, {"m": [0, 7]}, {"m": []}], [0.25, 7]),
        ([{"m": NAN}, {"m": NAN}, {}], None),
    ],
    ids=["NaN", "infinite", "missing", "odd kind", "entries", "lengths", "nowhere"],
)
def test_it_is_the_mean_over_the_nodes_that_have_it(aggregated, nodes, expected, warnings_logged):
    metrics = aggregated(*nodes)
    assert metrics["accuracy"] == pytest.approx(0.6)
    assert metrics.get("m") == pytest.approx(expected)
    assert len(warnings_logged("metric 'm'")) == 1
    assert not warnings_logged("set aside")


def test_a_function_of_ones_own_is_called_once_with_each_nodes_own_metrics(aggregated):
    calls = []

    def sums(contents, _):
        nodes = [content["metrics"] for content in contents]
        calls.append(sorted(sorted(key for key in m if "hits" in key) for m in nodes))
        known = sum(metrics.get("hits-0", 0) for metrics in nodes)
        return MetricRecord({"known": known, "strict": sum(m["hits-0"] for m in nodes)})

    metrics = aggregated({"hits-0": 3}, {"hits-0": 4, "hits-1": NAN}, {}, aggregate_fn=sums)
    assert calls == [[[], ["hits-0"], ["hits-0", "hits-1"]]]
    assert metrics["known"] == 7
    assert np.isnan(metrics["strict"])  # no number is made up


def test_a_subclass_that_passes_replies_on_gets_the_mean():
    class Passing(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return super().aggregate_evaluate(server_round, replies)

    grid = Federation([[10]] * 4)
    grid.faults[0, "evaluate"] = lambda content: content["metrics"].update({"auc": 0.7})
    metrics = run(make_strategy(Passing()), grid, 1).evaluate_metrics_clientapp[1]
    assert dict(metrics) == pytest.approx({"share-seen": 1, "auc": 0.7})


def test_an_aggregation_of_ones_own_that_copes_with_gaps_sees_them():
    class Counting(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return {"tp": np.float32(sum(r.content["metrics"].get("tp", 0) for r in replies))}

    grid = Federation([[10]] * 4)
    grid.faults[0, "evaluate"] = lambda content: content["metrics"].update({"tp": 5})
    assert run(make_strategy(Counting()), grid, 1).evaluate_metrics_clientapp[1] == {"tp": 5}


@pytest.mark.parametrize("step", ["train", "evaluate"])
@pytest.mark.parametrize("others", [{}, {"auc": NAN}], ids=["missing", "NaN"])
def test_a_subclass_runs_once_a_round_and_sees_the_gaps_that_it_passes_on(step, others):
    seen = []

    def noting(self, server_round, replies):
        seen.append(
            (server_round, sum(dict(r.content["metrics"]).get("auc") == 0.7 for r in replies))
        )
        return getattr(FedAvg, f"aggregate_{step}")(self, server_round, replies)

    grid = Federation([[10]] * 3)
    for node, own in enumerate([{"auc": 0.7}, others, others]):
        grid.faults[node, step] = lambda content, own=own: content["metrics"].update(own)
    subclass = type("Noting", (FedAvg,), {f"aggregate_{step}": noting})
    result = run(make_strategy(subclass()), grid, 3)
    assert seen == [(1, 1), (2, 1), (3, 1)]
    assert getattr(result, f"{step}_metrics_clientapp")[3]["auc"] == pytest.approx(0.7)


def test_an_aggregation_built_from_flowers_functions_runs_once_and_gets_no_false_mean():
    calls = []

    class Assembled(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            calls.append(server_round)
            contents = [reply.content for reply in replies]
            validate_message_reply_consistency(contents, "num-examples", check_arrayrecord=False)
            return aggregate_metricrecords(contents, "num-examples")

    grid = Federation([[10]] * 4)
    grid.faults[0, "evaluate"] = lambda content: content["metrics"].update({"auc": 0.7})
    metrics = run(make_strategy(Assembled()), grid, 1).evaluate_metrics_clientapp[1]
    assert calls == [1]
    assert dict(metrics) == pytest.approx({"share-seen": 1})


@pytest.mark.parametrize("fault", [GONE, SILENT])
def test_a_node_that_cannot_train_is_still_evaluated(fault):
    grid = Federation(10 * np.eye(4, dtype=int))
    grid.faults[0, "train"] = fault
    run(make_strategy(FedAvg()), grid, 12)
    assert grid.sent["evaluate"][0] == 12
