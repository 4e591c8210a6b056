import numpy as np
import pytest
from small_runs import finish

from flwr_kldselect.sim.apps.scores import score

NEW_KEYS = ("balanced-accuracy", "macro-auc", "calibration-error")


def figures(probabilities, labels):
    line = score(np.log(probabilities), np.array(labels))
    return [line[key] for key in ("accuracy", *NEW_KEYS)]


def test_a_model_that_always_names_the_common_class_is_found_out():
    assert figures([[0.99, 0.01]] * 10, [0] * 9 + [1]) == [0.9, 0.5, 0.5, 0.09]


def test_the_scores_of_a_case_worked_by_hand():
    rare = np.array([0.09, 0.11, 0.62, 0.3, 0.75])
    # Five of the six pairs are in order. The first two rows share a bin.
    gaps = abs(0.91 + 0.89 - 2) + 0.62 + 0.7 + 0.25
    assert figures(np.c_[1 - rare, rare], [0, 0, 0, 1, 1]) == pytest.approx(
        [3 / 5, (2 / 3 + 1 / 2) / 2, 5 / 6, gaps / 5], abs=1e-5
    )


def test_errors_of_calibration_cancel_within_a_bin_only():
    assert figures([[0.61, 0.39], [0.65, 0.35]], [0, 1])[3] == pytest.approx(0.13)
    assert figures([[0.59, 0.41], [0.65, 0.35]], [0, 1])[3] == pytest.approx(0.53)


def test_classes_without_test_rows_are_left_out():
    assert figures([[0.8, 0.1, 0.1], [0.1, 0.6, 0.3]], [0, 2])[1:3] == [0.5, 1.0]


def test_what_is_undefined_is_null():
    assert figures([[0.8, 0.2], [0.8, 0.2]], [0, 0]) == [1.0, 1.0, None, 0.2]
    assert figures([[np.nan, 0.2], [0.2, 0.8]], [0, 1])[2:] == [None, None]


@pytest.mark.parametrize("selector", ["balanced", "none"])
def test_each_evaluated_round_records_them(tmp_path, selector):
    first, *_, last = finish(tmp_path, selector=selector)
    assert not set(NEW_KEYS) & set(first)
    assert last["balanced-accuracy"] == pytest.approx(np.mean(last["class-accuracy"]), abs=1e-4)
    assert 0 < last["calibration-error"] < last["accuracy"] < last["macro-auc"] < 1
