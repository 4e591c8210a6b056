"""What is particular to the selector that is fair to samples, and budgets for each client."""

import pickle

import numpy as np
import pytest
from federations import draw_split

from flwr_kldselect import select
from flwr_kldselect.selection.options import SELECTORS


def plans(histograms, rounds, selector="stratified", **options):
    state = None
    for _ in range(rounds):
        plan = select(
            histograms, selector=selector, state=state, **{"client_budget": 128, **options}
        )
        state = plan.state
        yield plan


@pytest.mark.parametrize("split", ["dirichlet-0.1", "longtail-0.1", "shards-1", "shards-2"])
def test_rounds_meet_the_threshold_and_nobody_is_left_out(split):
    histograms = draw_split(split, 0)
    made = list(plans(histograms, 120))
    assert np.mean([plan.stop_reason == "threshold" for plan in made]) >= 0.95
    assert (made[-1].state.last_turn[histograms.any(axis=1)] > 50).all()


def test_the_samples_of_a_class_are_drawn_more_evenly_than_by_balanced():
    histograms = draw_split("dirichlet-0.1", 0)

    def spread(selector):
        *_, last = plans(histograms, 100, selector)
        draws = last.state.asked[histograms > 0] / histograms[histograms > 0]
        draws = np.repeat(draws, histograms[histograms > 0])
        return draws.std() / draws.mean()

    assert spread("stratified") < min(0.3, spread("balanced") / 2)


def test_a_rare_class_is_found_in_a_large_federation():
    histograms = np.zeros((20_000, 3), int)
    histograms[:, 0], histograms[[7, 9000], 1], histograms[15_000, 2] = 100, 90, 80
    assert all(plan.quotas.any(axis=0).all() for plan in plans(histograms, 5, target="uniform"))


@pytest.mark.parametrize("selector", ["balanced", "stratified"])
def test_many_seats_cover_many_classes(selector):
    histograms = 50 * np.eye(200, dtype=int)[np.arange(1000) % 200]
    for plan in plans(histograms, 3, selector, max_clients=200):
        assert plan.kld < 0.1


@pytest.mark.parametrize("selector", SELECTORS)
def test_each_client_may_have_its_own_budget(selector):
    histograms = draw_split("dirichlet-0.5", 0)
    budgets = np.random.default_rng(0).choice([0, 3, 20, 10**6], len(histograms))
    for plan in plans(histograms, 10, selector, client_budget=budgets.tolist(), min_quota=5):
        totals = plan.quotas.sum(axis=1)
        assert ((totals >= 5) & (totals <= budgets[plan.clients])).all()
    same, single = (next(plans(histograms, 1, selector, client_budget=b)) for b in ([50] * 100, 50))
    assert same.quotas.tolist() == single.quotas.tolist()


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ([5], "one for each of the 2 clients"),
        ([5, -1], r"client_budget\[1\] must be at least 0"),
        ([5, 0.5], r"client_budget\[1\] must be a whole number"),
        ([0, 0], "no client with data has a client_budget"),
    ],
)
def test_bad_budgets_are_named(budgets, message):
    with pytest.raises(ValueError, match=message):
        select([[4, 0], [0, 4]], client_budget=budgets)


def test_a_selector_sees_the_holdings_beside_the_offers():
    class Curious:
        def choose(self, request):
            request = pickle.loads(pickle.dumps(request))  # as for a pool of processes
            self.saw = [x.tolist() for x in (request.holdings, request.limits, request.offers)]
            return SELECTORS["random"].choose(request)

    select([[90, 10]], selector=(selector := Curious()), client_budget=30, target="uniform")
    assert selector.saw == [[[90, 10]], [30], [[20, 10]]]


def test_a_clients_offer_under_its_own_budget_is_the_same_however_it_is_read():
    class Reader:
        def choose(self, request):
            self.some, self.whole = request.rows([7, 2, 5]), request.offers
            return SELECTORS["random"].choose(request)

    rng, reader = np.random.default_rng(0), Reader()
    budgets = rng.integers(1, 60, 300)
    select(rng.integers(5, 40, (300, 12)), selector=reader, client_budget=budgets)
    assert reader.some.tolist() == reader.whole[[7, 2, 5]].tolist()
    assert reader.whole.sum(axis=1).tolist() == budgets.tolist()
