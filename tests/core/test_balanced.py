import numpy as np
import pytest
from federations import SPLITS, draw_split

from flwr_kldselect import select
from flwr_kldselect.selection.options import SelectionOptions
from flwr_kldselect.selection.outlook import look_ahead

HOSPITALS = np.array([[990, 10], [1980, 20], [495, 5], [2970, 30], [792, 8], [1485, 15]])


@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.parametrize("split", SPLITS)
def test_balance_reach_and_fairness_over_200_rounds(split, seed):
    histograms = draw_split(split, seed)
    sizes = histograms.sum(axis=1)
    asked, last_turn = np.zeros_like(histograms), np.zeros(100)
    state, met, longest_wait = None, 0, 0
    for number in range(1, 201):
        plan = select(histograms, state=state, target="uniform")
        state = plan.state
        assert len(plan.clients) == 10
        met += plan.kld < 0.1
        asked[plan.clients] += plan.quotas
        is_real = plan.quotas.sum(axis=1) >= np.maximum(10, sizes[plan.clients] / 10)
        last_turn[plan.clients[is_real]] = number
        longest_wait = max(longest_wait, number - last_turn[sizes >= 10].min())
    assert met / 200 >= (0.85 if "longtail" in split else 0.95)
    assert np.minimum(asked, histograms).sum() >= 0.97 * sizes.sum()
    assert longest_wait <= 50
    assert asked.sum() / 200 >= 0.5 * 10 * sizes[sizes > 0].mean()


def volume(histograms):
    """Return the mean round's samples, in random rounds."""
    figures = look_ahead(histograms, SelectionOptions(target="uniform"), 100).figures()
    return figures["mean_samples"] / (10 * histograms.sum() / histograms.any(axis=1).sum())


def test_holders_of_scarce_classes_come_early_so_that_rounds_stay_large():
    assert volume(draw_split("longtail-0.1", 100)) > 0.7  # by strict rotation, under 0.6


def test_huge_clients_are_not_called_early_round_after_round():
    assert volume(draw_split("dirichlet-0.02", 100)) < 1.4


def test_classes_left_out_come_first_in_the_next_round():
    histograms = 50 * np.eye(100, dtype=int)[np.random.default_rng(0).permutation(300) % 100]
    state, covered = None, set()
    for _ in range(20):
        plan = select(histograms, 5, state=state)
        state = plan.state
        assert (plan.stop_reason, plan.kept, len(plan.missing_classes)) == ("max-clients", 1, 95)
        covered |= set(np.flatnonzero(plan.quotas.any(axis=0)))
    assert len(covered) == 100


def test_a_client_with_only_a_common_class_is_not_starved_by_left_out_classes():
    histograms = 20 * np.eye(30, dtype=int)
    histograms[:, 0] = 20
    outlook = look_ahead(histograms, SelectionOptions(max_clients=2), 150)
    assert outlook.longest_wait <= 50
    assert outlook.reached[-1] == 1


def test_a_class_of_three_samples_does_not_trim_the_round_away():
    histograms = draw_split("dirichlet-0.5", 0)
    histograms[:, 9] = 0
    histograms[7, 9] = 3
    outlook = look_ahead(histograms, SelectionOptions(kld_threshold=0.05, target="uniform"), 60)
    assert min(outline.kept for outline in outlook.rounds) >= 0.4
    assert {outline.stop_reason for outline in outlook.rounds} <= {"min-keep", "max-clients"}
    assert outlook.longest_wait <= 50
    lacks = [9 in outline.missing_classes for outline in outlook.rounds]
    assert 0.3 <= 1 - np.mean(lacks) <= 0.6  # its holder is neither forgotten nor overworked


def test_min_keep_outranks_the_threshold():
    plan = select(HOSPITALS, target="uniform")
    assert (len(plan.clients), plan.stop_reason) == (6, "min-keep")
    assert 0.4 <= plan.kept < 0.5
    assert plan.quotas[:, 1].sum() == HOSPITALS[:, 1].sum()


def test_without_min_keep_the_threshold_is_met_at_any_cost():
    plan = select(HOSPITALS, min_keep=0, target="uniform")
    assert plan.stop_reason == "threshold"
    assert plan.kept < 0.04


def test_the_cut_is_no_deeper_than_the_threshold_needs():
    plan = select([[1000, 0], [0, 300]], target="uniform")
    assert plan.quotas.sum(axis=0).tolist() == [770, 300]
    assert plan.kld < 0.1 <= select([[771, 300]], selector="random", target="uniform").kld


def test_a_round_budget_is_spent_evenly_and_in_full():
    plan = select(draw_split("dirichlet-0.5", 0), round_budget=1000)
    assert plan.quotas.sum(axis=0).tolist() == [100] * 10


@pytest.mark.parametrize("target", ["federation", [5, 4, 3, 2, 1, 1, 1, 1, 1, 0]])
def test_other_targets_are_met(target):
    histograms = draw_split("longtail-0.1", 0)
    weights = histograms.sum(axis=0) if target == "federation" else np.array(target)
    outlook = look_ahead(histograms, SelectionOptions(target=target), 40)
    pooled = sum(outline.quotas.sum(axis=0) for outline in outlook.rounds)
    assert outlook.figures()["threshold_met"] == 1
    assert pooled / pooled.sum() == pytest.approx(weights / weights.sum(), abs=0.04)


def test_scarce_classes_are_found_in_a_large_federation():
    histograms = np.zeros((20_000, 4), dtype=int)
    histograms[:, 0] = 100
    histograms[-9:] = 100 * np.eye(4, dtype=int)[[1, 2, 3] * 3]
    assert (
        look_ahead(histograms, SelectionOptions(target="uniform"), 5).figures()["threshold_met"]
        == 1
    )


@pytest.mark.parametrize(("seats", "budget"), [(10, 200), (10, 500), (100, 5000)])
def test_a_round_budget_keeps_many_classes_even(seats, budget):
    plan = select(np.full((200, 100), 5), seats, round_budget=budget)
    assert plan.quotas.sum(axis=0).tolist() == [budget // 100] * 100


@pytest.mark.parametrize("budget", [{"round_budget": 64}, {"client_budget": 7}])
def test_a_budget_under_the_number_of_classes_still_reaches_them_all(budget):
    outlook = look_ahead(np.full((20, 100), 5), SelectionOptions(**budget), 8)
    assert outlook.rounds[-1].absent_classes == ()
    assert sum(outline.quotas.sum(axis=0) for outline in outlook.rounds).all()


def test_a_client_budget_cuts_towards_the_target():
    plan = select(np.tile([900, 100], (20, 1)), target="federation", client_budget=100)
    assert plan.quotas.tolist() == [[90, 10]] * 10


def test_a_cohort_of_one_still_reaches_everybody():
    outlook = look_ahead(draw_split("dirichlet-0.1", 0), SelectionOptions(max_clients=1), 200)
    assert len({outline.clients[0] for outline in outlook.rounds}) == 100


def test_a_budget_that_limits_the_seats_is_the_reason():
    assert select(50 * np.eye(4), round_budget=25, min_quota=10).stop_reason == "round-budget"
