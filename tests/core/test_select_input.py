import re
import subprocess
import sys

import numpy as np
import pytest

from flwr_kldselect import Oversampling, SelectionState, select


@pytest.mark.parametrize(
    ("histograms", "message"),
    [
        ([[1, 2], [3, -4]], "negative, but client 1 has -4 for class 1"),
        ([[1.5, 2]], "whole numbers, but client 0 has 1.5 for class 0"),
        ([[1, np.nan]], "finite, but client 0 has nan"),
        ([[1, np.inf]], "finite, but client 0 has inf"),
        ([[1, 2], [3]], "ragged: client 1 has 1 counts, but client 0 has 2"),
        ([[0, 0], [0, 0]], "all zero"),
        ([1, 2], "got shape (2,)"),
        ([], "got shape (0,)"),
        ([[1, "2"]], "numbers, but client 0 has '2' for class 1"),
        ([[1, None]], "has None"),
        ([[True, False]], "has True"),
        ([[10**15, 1]], "has 1000000000000000"),
        ([[10**30, 1]], "at most"),
        (np.array([[2**64 - 1, 1]], np.uint64), "has 18446744073709551615"),
    ],
)
def test_bad_histograms_are_named(histograms, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        select(histograms)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_clients": 0}, "max_clients must be at least 1, got 0"),
        ({"max_clients": 2.5}, "got 2.5"),
        ({"max_clients": True}, "got True"),
        ({"kld_threshold": -0.1}, "got -0.1"),
        ({"kld_threshold": float("nan")}, "got nan"),
        ({"kld_threshold": "0.1"}, "got '0.1'"),
        ({"selector": "ballanced"}, "Did you mean 'balanced'?"),
        ({"selector": len}, "choose(request)"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"min_clients": 11}, "min_clients=11 is above max_clients=10"),
        ({"min_keep": 1.5}, "got 1.5"),
        ({"target": [1, 1, 1]}, "3 weights, but there are 2 classes"),
        ({"target": [1, -1]}, "target[1]"),
        ({"target": [0, 0]}, "a weight above 0"),
        ({"target": "global"}, "unknown target 'global'"),
        ({"min_quota": 50}, "the largest holds 7"),
        ({"min_quota": 5, "client_budget": 4}, "at least 5, got 4"),
        ({"min_clients": 3, "round_budget": 2}, "at least 3, got 2"),
        ({"oversampling": 0.5}, "got 0.5"),
        ({"state": {}}, "an earlier plan's state"),
        ({"state": select([[1, 1]]).state}, "shape (1, 2), got (2, 2)"),
    ],
)
def test_senseless_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        select([[1, 2], [3, 4]], **options)


def test_a_damaged_state_is_refused():
    saved = select([[1, 2], [3, 4]]).state.to_arrays()
    with pytest.raises(ValueError, match="format 2"):
        SelectionState.from_arrays({**saved, "version": np.array(2)})
    with pytest.raises(ValueError, match="damaged: 'asked'"):
        SelectionState.from_arrays({**saved, "asked": saved["asked"][:1]})


def test_oversampling_follows_algorithm_1():
    settings = Oversampling(decay=0.1, decay_step=0.5, repeat_threshold=0.1)
    state, seen = None, []
    for _ in range(4):
        plan = select([[95, 5, 0, 0]], selector="random", oversampling=settings, state=state)
        state = plan.state
        seen.append((plan.quotas[0].tolist(), state.decay))
    # The levels are 25 e^-0.1, 25 e^-1.2, 25 e^-1.8 and 25 e^-2.4, rounded up.
    assert [quota for quota, _ in seen] == [[95, n, 0, 0] for n in (23, 8, 5, 5)]
    assert [decay for _, decay in seen] == pytest.approx([0.6] * 4)
    assert plan.kept == 1


def loaded_modules(code):
    script = f"{code}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_the_package_loads_no_heavy_library():
    assert not loaded_modules("import flwr_kldselect") & {"torch", "ray", "flwr"}
    assert not loaded_modules("from flwr_kldselect import *") & {"torch", "ray"}
