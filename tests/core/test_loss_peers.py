"""oort and power-of-choice, and the outcomes that any selector can read."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from federation import GONE, Federation, at, make_strategy, one_class_each, run

from flwr_kldselect import Cohort, History, Oort, PowerOfChoice, select

EVEN = np.full((20, 2), 50)


def tried(count=20, **known):
    ones = np.ones(count)
    history = replace(
        History.blank(count), rounds=np.ones(count, int), samples=ones, losses=ones, seconds=ones
    )
    return replace(history, **{name: np.array(values) for name, values in known.items()})


def picks(selector, history, histograms=EVEN, seats=4):
    """Return the share of 200 seeds on which each client is picked."""
    cohorts = [
        select(histograms, seats, selector=selector, history=history, seed=seed).clients
        for seed in range(200)
    ]
    return np.bincount(np.concatenate(cohorts), minlength=len(histograms)) / 200


def test_power_of_choice_keeps_the_highest_losses_of_those_drawn():
    history = tried(losses=[np.nan, *range(15), np.nan, 16, 17, 18], rounds=[0] + [1] * 19)
    assert np.flatnonzero(picks(PowerOfChoice(draws_per_seat=5), history)).tolist() == [
        0,
        17,
        18,
        19,
    ]
    shares = picks("power-of-choice", history)
    assert not shares[1:5].any()
    assert shares[0] == pytest.approx(8 / 20, abs=0.1)


def test_power_of_choice_draws_by_size():
    shares = picks(PowerOfChoice(draws_per_seat=1), None, [[300], [100]], seats=1)
    assert shares[0] == pytest.approx(0.75, abs=0.08)


def test_oort_goes_by_samples_times_loss():
    histograms = np.full((20, 1), 100)
    histograms[:2] = 300
    history = tried(losses=[1] * 18 + [3, 3])
    assert np.flatnonzero(picks("oort", history, histograms)).tolist() == [0, 1, 18, 19]


def test_oort_discounts_slow_and_failed_clients_until_its_pacer_relaxes():
    history = tried(
        losses=[2] * 4 + [1] * 15 + [0],
        seconds=[9, 9, 1, 1] + [1] * 16,
        has_failed=np.arange(20) == 2,
    )
    assert (picks("oort", history)[:4] > 0).tolist() == [False, False, False, True]
    assert picks(Oort(penalty=0), history)[:4].all()
    assert picks("oort", replace(history, round_losses=np.linspace(9, 1, 400)))[:4].all()
    assert not picks("oort", replace(history, round_losses=np.linspace(1, 9, 400)))[:3].any()


def test_oort_tries_fast_clients_first_if_their_times_are_known():
    history = replace(History.blank(20), seconds=np.array([1.0] * 10 + [10.0] * 10))
    assert picks("oort", history)[10:].sum() < 0.2


def test_oorts_pacer_relaxes_when_utility_stalls():
    history = tried(losses=[2] * 4 + [1] * 15 + [0], seconds=[9] * 4 + [1] * 16)
    assert not picks("oort", history)[:4].any()
    assert picks("oort", replace(history, round_losses=np.linspace(1, 1.5, 400)))[:4].all()


@pytest.mark.parametrize(("done", "explored"), [(0, 9), (30, 5), (200, 2)])
def test_oorts_exploration_decays(done, explored):
    state = replace(select(EVEN).state, round=done)
    plan = select(EVEN, 10, selector="oort", history=tried(rounds=[1] * 10 + [0] * 10), state=state)
    assert np.count_nonzero(plan.clients >= 10) == explored


def test_oort_comes_back_to_those_it_has_not_seen_for_long():
    state = replace(select(EVEN).state, round=50)
    plan = select(EVEN, 4, selector="oort", history=tried(rounds=[50] * 16 + [2] * 4), state=state)
    assert sorted(plan.clients) == [16, 17, 18, 19]


class Watcher:
    def choose(self, request):
        self.history = copy.deepcopy(request).history
        return Cohort(request.candidates[:2])


def test_a_selector_of_ones_own_sees_the_outcomes():
    grid, watcher = Federation(one_class_each(3)), Watcher()
    grid.faults[0, "train"] = lambda content: content["metrics"].update({"nll": 0.5})
    events = {1: lambda: grid.faults.update({(1, "train"): GONE})}
    run(make_strategy(selector=watcher, loss_key="nll"), grid, 3, at(events))
    history = watcher.history
    assert history.rounds.tolist() == [2, 2, 0]
    assert history.has_failed.tolist() == [False, True, False]
    np.testing.assert_equal(history.losses, [0.5, np.nan, np.nan])
    np.testing.assert_equal(history.samples, [20, 20, np.nan])
    assert (history.seconds > 0).tolist() == [True, True, False]
    assert history.round_losses.tolist() == [10, 10]


@pytest.mark.parametrize("selector", ["oort", "power-of-choice"])
@pytest.mark.parametrize("loss", [np.nan, 1e308, [1.0]])
def test_an_unusable_loss_is_warned_of_once(selector, loss, caplog):
    grid, strategy = Federation(one_class_each(6)), make_strategy(selector=selector, max_clients=6)
    grid.faults[0, "train"] = lambda content: content["metrics"].update({"train_loss": loss})
    run(strategy, grid, 4)
    assert len(strategy.plans[4].replied) == 6
    assert caplog.text.count("Set loss_key") == 1


def test_a_history_of_another_table_is_refused():
    with pytest.raises(ValueError, match=r"history.rounds must have shape \(20,\)"):
        select(EVEN, history=History.blank(3))
