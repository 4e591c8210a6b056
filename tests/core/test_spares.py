"""``spare_clients``: second holders, and rounds that do not wait for those who are not needed."""

import json

import numpy as np
import pytest
from federation import GONE, SILENT, Federation, first_array, make_strategy, one_class_each, run
from flwr.serverapp.strategy import FedAvg

from flwr_kldselect import secure_sum_mod
from flwr_kldselect.cli.main import main


class Delaying(Federation):
    """A node's reply to training comes after ``delays[partition]`` further pulls."""

    def __init__(self, histograms, delays, **options):
        super().__init__(histograms, **options)
        self.delays, self.left = delays, {}

    def deliver(self, message):
        partition = self.contexts[message.metadata.dst_node_id].node_config["partition-id"]
        if message.metadata.message_type == "train" and "config" in message.content:
            self.left[message.metadata.message_id] = self.delays.get(partition, 0)
        return super().deliver(message)

    def pull_messages(self, message_ids):
        for key in (wanted := list(message_ids)):
            self.left[key] = self.left.get(key, 0) - 1
        return super().pull_messages([key for key in wanted if self.left[key] < 0])


def statuses(report):
    return {int(member.client): member.status for member in report.outcomes}


@pytest.mark.parametrize("selector", ["balanced", "stratified", "paper"])
@pytest.mark.parametrize("rare", [200, 10])
def test_every_class_gets_a_second_holder(selector, rare):
    histograms = [h * (rare if k % 4 == 0 else 200) for k, h in enumerate(one_class_each(24, 1))]
    strategy = make_strategy(selector=selector, spare_clients=4, target="uniform")
    run(strategy, Federation(histograms), 6)
    for report in strategy.plans.values():
        assert len(set(report.clients)) == len(report.clients) > 4
        assert 1 not in np.count_nonzero(report.quotas, axis=0)


def test_so_does_a_rare_class_of_the_federations_own_mix():
    histograms = [[100, 100, 0, 0]] * 20 + [[100, 100, 5, 0]] * 2
    strategy = make_strategy(spare_clients=1, max_clients=4)
    run(strategy, Federation(histograms), 12)
    holders = [
        (r.quotas[:4, 2].any(), np.count_nonzero(r.quotas[:, 2])) for r in strategy.plans.values()
    ]
    assert {count for is_in_cohort, count in holders if is_in_cohort} == {2}


def test_a_spare_brings_a_class_that_the_cohort_lacks_and_is_waited_for():
    grid = Delaying(one_class_each(8), dict.fromkeys(range(4), 2))
    run(strategy := make_strategy(max_clients=2, spare_clients=4, target="uniform"), grid, 1)
    assert all(strategy.plans[1].class_samples)


def test_a_stalled_node_is_not_waited_for_blamed_or_asked_again(warnings_logged):
    grid = Delaying(one_class_each(8, 500), {5: 10**9})
    result = run(strategy := make_strategy(FedAvg(), spare_clients=4), grid, 5)
    assert statuses(strategy.plans[1]) == {k: "spare" if k == 5 else "trained" for k in range(8)}
    assert (grid.sent["train"][5], grid.sent["evaluate"][5]) == (1, 0)
    assert not warnings_logged("key '5'")
    assert all(report.verified for report in strategy.plans.values())
    assert first_array(result) == pytest.approx([1.25] * 4, rel=0.1)


def test_a_slow_nodes_class_is_waited_for():
    grid = Delaying(one_class_each(8), {0: 3, 4: 6, 1: 6})
    run(strategy := make_strategy(spare_clients=4), grid, 1)
    assert [k for k, status in statuses(strategy.plans[1]).items() if status == "spare"] in (
        [1, 4],
        [4, 1],
    )
    assert min(strategy.plans[1].class_samples) >= 20


def test_a_late_reply_is_thrown_away_and_its_node_comes_back():
    grid = Delaying(one_class_each(8), {5: 3})
    result = run(make_strategy(spare_clients=4), grid, 8)
    assert 1 < grid.sent["train"][5] < 8
    assert len(grid._replies) <= 1
    assert first_array(result).sum() == pytest.approx(8)


def test_the_slower_half_is_waited_for_in_every_third_of_its_turns():
    grid = Delaying([[50] * 4] * 8, dict.fromkeys(range(4, 8), 1))
    run(strategy := make_strategy(spare_clients=4), grid, 9)
    for slow in range(4, 8):
        turns = [statuses(report)[slow] for report in strategy.plans.values()]
        assert turns == ["spare", "spare", "trained"] * 3


def test_nobody_is_waited_for_who_cannot_bring_what_is_missing():
    grid = Delaying(one_class_each(8), {5: 10**9})
    grid.faults = {(0, "train"): GONE, (4, "train"): GONE}
    run(strategy := make_strategy(spare_clients=4), grid, 1)
    assert [statuses(strategy.plans[1])[k] for k in (0, 4, 5)] == ["failed", "failed", "spare"]


def test_one_that_is_needed_and_silent_has_timed_out():
    grid = Federation(one_class_each(7))
    grid.faults[3, "train"] = SILENT
    run(strategy := make_strategy(spare_clients=3), grid, 1, timeout=0.1)
    assert statuses(strategy.plans[1])[3] == "silent"


def test_a_class_that_came_twice_does_not_count_twice():
    grid = Federation(one_class_each(8, 500))
    grid.faults = {(0, "train"): GONE, (1, "train"): GONE}
    result = run(strategy := make_strategy(spare_clients=4), grid, 1)
    assert first_array(result) == pytest.approx([0.25] * 4, abs=0.002)
    report = strategy.plans[1]
    assert report.class_samples == pytest.approx(
        first_array(result) * sum(report.class_samples), 0.01
    )
    assert {member.samples for member in report.outcomes} == {0, 500}


def test_it_works_beside_secure_sums():
    grid = Delaying(one_class_each(5), {0: 10**9}, mods=[secure_sum_mod])
    result = run(strategy := make_strategy(spare_clients=1, secure_sum=True), grid, 2)
    assert statuses(strategy.plans[1])[0] == "spare"
    assert first_array(result) == pytest.approx([0.5] * 4, abs=1e-6)


def test_budgets_and_the_cap_on_participation_hold():
    strategy = make_strategy(spare_clients=4, max_participation=0.5, client_budget=10)
    run(strategy, grid := Federation(one_class_each(12)), 10)
    assert {len(report.clients) for report in strategy.plans.values()} == {6}
    assert max(grid.sent["train"].values()) == 5
    assert max(report.quotas.max() for report in strategy.plans.values()) == 10


def test_the_report_tells_spares_from_failures(tmp_path):
    strategy = make_strategy(spare_clients=4, log=tmp_path / "run.jsonl")
    run(strategy, Delaying(one_class_each(8), {5: 1}), 6)
    assert main(["report", str(tmp_path / "run.jsonl"), "--out", str(tmp_path), "--no-plots"]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "Nothing stands out" in report
    assert "spare" in json.dumps(strategy.plans[1].to_dict())
    assert "Trainings not needed" in report
