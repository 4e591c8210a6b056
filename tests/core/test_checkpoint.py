import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from federation import (
    SILENT,
    Federation,
    cohorts,
    first_array,
    initial_model,
    make_strategy,
    matrix_under_muon,
    run,
)
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as flower

from flwr_kldselect import CheckpointError, Cohort, FedCBS, FederationError

HISTOGRAMS = np.random.default_rng(0).choice([0, 0, 3, 40], (14, 4)) + np.eye(14, 4, dtype=int)
INNER = {
    "FedAvg": lambda: flower.FedAvg(fraction_evaluate=0.0),
    "FedAvgM": lambda: flower.FedAvgM(fraction_evaluate=0.0, server_momentum=0.8),
    "FedAdam": lambda: flower.FedAdam(fraction_evaluate=0.0),
    "FedYogi": lambda: flower.FedYogi(fraction_evaluate=0.0),
    "FedAdagrad": lambda: flower.FedAdagrad(fraction_evaluate=0.0),
}


def troubled_run(inner, rounds, id_seed, **arguments):
    grid = Federation(HISTOGRAMS, id_seed=id_seed)
    grid.faults[1, "train"] = SILENT
    strategy = make_strategy(INNER[inner](), oversampling=True, seed=3)
    return strategy, run(strategy, grid, rounds, **arguments), grid


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.mark.parametrize("stop", [1, 6])
@pytest.mark.parametrize("inner", INNER)
def test_a_resumed_run_equals_an_unbroken_one(inner, stop, path):
    unbroken, expected, whole_grid = troubled_run(inner, 14, id_seed=0)
    first, _, first_grid = troubled_run(inner, stop, id_seed=1, checkpoint=path)
    second, result, second_grid = troubled_run(inner, 14, id_seed=2, checkpoint=path)
    assert list(second.plans) == list(range(stop + 1, 15))
    assert cohorts(first) | cohorts(second) == cohorts(unbroken)
    assert first_array(result).tolist() == first_array(expected).tolist()
    assert result.train_metrics_clientapp == expected.train_metrics_clientapp
    assert first_grid.drawn[0] + second_grid.drawn[0] == whole_grid.drawn[0]


def test_server_muon_resumes_with_its_momentum(path, warnings_logged):
    unbroken = matrix_under_muon(HISTOGRAMS, 6).tolist()
    assert matrix_under_muon(HISTOGRAMS, 3, checkpoint=path).tolist() != unbroken
    assert matrix_under_muon(HISTOGRAMS, 6, checkpoint=path).tolist() == unbroken
    assert not warnings_logged()


def test_a_run_killed_at_any_moment_resumes(path):
    call = f"troubled_run('FedAvgM', 10**6, 1, checkpoint={str(path)!r})"
    script = f"from core.test_checkpoint import troubled_run; {call}"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for delay in (0.05, 0.113, 0.171):
        before = path.stat().st_mtime_ns if path.exists() else 0
        with subprocess.Popen(
            [sys.executable, "-c", script], env=environment, stderr=subprocess.DEVNULL
        ) as child:
            try:
                while child.poll() is None and (
                    not path.exists() or path.stat().st_mtime_ns == before
                ):
                    time.sleep(0.01)
                time.sleep(delay)
                assert child.poll() is None
            finally:
                child.kill()
    rounds = troubled_run("FedAvgM", 0, id_seed=2, checkpoint=path)[0].completed_rounds + 3
    result = troubled_run("FedAvgM", rounds, id_seed=2, checkpoint=path)[1]
    assert (
        first_array(result).tolist() == first_array(troubled_run("FedAvgM", rounds, 0)[1]).tolist()
    )


def test_a_hand_written_loop_saves_and_restores_the_momentum(path):
    def strategy():
        return make_strategy(flower.FedAdam())

    first, second, grid = strategy(), strategy(), Federation(HISTOGRAMS)
    messages = first.configure_train(1, initial_model(), ConfigRecord(), grid)
    arrays, _ = first.aggregate_train(1, grid.send_and_receive(messages))
    first.save_checkpoint(path, arrays)
    assert second.load_checkpoint(path)["0"].data == arrays["0"].data
    assert second.completed_rounds == 1
    assert second.strategy.m_t["0"].tolist() == first.strategy.m_t["0"].tolist() != [0] * 4


def test_a_checkpoint_from_before_round_1_opens(path):
    make_strategy().save_checkpoint(path, initial_model())
    assert first_array(run(make_strategy(), Federation(HISTOGRAMS), 1, checkpoint=path)).any()


def test_damage_is_refused_and_the_file_left_as_it_was(path):
    run(make_strategy(), Federation(HISTOGRAMS), 2, checkpoint=path)
    whole = path.read_bytes()
    flipped = whole.replace(b'"completed-rounds": 2', b'"completed-rounds": 3')
    for damaged in (b"", b"text", whole[: len(whole) // 2], whole[:-1], flipped):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="damaged"):
            run(make_strategy(), Federation(HISTOGRAMS), 3, checkpoint=path)
        assert path.read_bytes() == damaged


def test_a_mismatch_is_named_and_changes_nothing(path):
    run(make_strategy(), Federation(HISTOGRAMS), 2, checkpoint=path)
    whole = path.read_bytes()
    for strategy, message in [
        (make_strategy(seed=1), "seed=0, but this run has seed=1"),
        (make_strategy(selector="paper"), "selector='balanced'"),
        (make_strategy(INNER["FedAdam"]()), r"strategy=\['FedAvg'\]"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            strategy.load_checkpoint(path)
        assert strategy.completed_rounds == 0
    with pytest.raises(
        CheckpointError, match=r"another model: array '0' is \(4,\) there, and \(3,\)"
    ):
        make_strategy().start(
            Federation(HISTOGRAMS), ArrayRecord([np.zeros(3)]), 3, checkpoint=path
        )
    assert path.read_bytes() == whole


def test_a_newer_format_asks_for_an_upgrade(path):
    header = json.dumps({"kind": "flwr-kldselect checkpoint", "format": 5}).encode()
    np.savez(path, header=np.frombuffer(header, np.uint8))
    with pytest.raises(CheckpointError, match=r"format 5.*upgrade"):
        make_strategy().load_checkpoint(path)


def test_a_failed_write_keeps_the_old_checkpoint(path, monkeypatch):
    strategy = make_strategy()
    run(strategy, Federation(HISTOGRAMS), 1, checkpoint=path)
    whole = path.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        strategy.save_checkpoint(path, initial_model())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (whole, [path])


class Remembering(flower.FedAvgM):
    """Moves the model by all that it has noted so far."""

    def __init__(self, scale=1.0):
        super().__init__(fraction_evaluate=0.0, server_momentum=0.5)
        self.scale, self.lock, self.loader = scale, threading.Lock(), range(10)
        self.best, self.notes = -np.inf, {}

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        first, second = arrays.to_numpy_ndarrays()
        self.best, self.last = max(self.best, first.max()), arrays
        self.notes[server_round, b"key"] = [first, {1}, None]
        noted = sum(note[0] for note in self.notes.values()) + self.best
        return ArrayRecord([first + self.scale * noted, second]), metrics


class Drawing(flower.FedAvg):
    def __init__(self):
        super().__init__(fraction_evaluate=0.0)
        self.rng = np.random.default_rng(0)

    def aggregate_train(self, server_round, replies):
        return ArrayRecord([self.rng.random(4), np.zeros((2, 2), np.float32)]), None


class DrawingAndSaving(Drawing):
    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


@pytest.mark.parametrize("kind", [Remembering, DrawingAndSaving])
def test_a_strategy_of_ones_own_resumes_with_its_state(kind, path, warnings_logged):
    for rounds in (2, 2, 3, 5):
        result = run(make_strategy(kind()), Federation(HISTOGRAMS), rounds, checkpoint=path)
    unbroken = run(make_strategy(kind()), Federation(HISTOGRAMS), 5)
    assert first_array(result).tolist() == first_array(unbroken).tolist()
    assert not warnings_logged()


def test_a_setting_of_ones_own_may_change_on_resuming(path):
    run(make_strategy(Remembering()), Federation(HISTOGRAMS), 1, checkpoint=path)
    make_strategy(inner := Remembering(scale=2.0)).load_checkpoint(path)
    assert (inner.scale, len(inner.notes)) == (2, 1)


def test_a_state_that_could_not_be_saved_refuses_the_resume(path, warnings_logged):
    run(make_strategy(Drawing()), Federation(HISTOGRAMS), 2, checkpoint=path)
    assert len(warnings_logged("a resume will be refused")) == 1
    with pytest.raises(CheckpointError, match=r"Drawing has changed 'rng'.*state_dict"):
        run(make_strategy(Drawing()), Federation(HISTOGRAMS), 3, checkpoint=path)


def test_a_selector_of_ones_own_resumes_with_its_state(path):
    class Counting:
        count = 0

        def choose(self, request):
            self.count += 1
            return Cohort([self.count])

    for rounds in (2, 3):
        strategy = make_strategy(selector=Counting())
        run(strategy, Federation(HISTOGRAMS), rounds, checkpoint=path)
    assert strategy.plans[3].clients == ("3",)


def test_a_run_keeps_its_target_unless_another_is_named(path):
    run(make_strategy(target="uniform"), Federation([[90, 10]]), 1, checkpoint=path)
    run(resumed := make_strategy(), Federation([[90, 10]]), 2, checkpoint=path)
    assert resumed.plans[2].quotas.tolist() == [[31, 10]]
    with pytest.raises(CheckpointError, match="target='uniform'"):
        make_strategy(target="federation").load_checkpoint(path)


def test_a_selectors_own_settings_must_match(path):
    make_strategy(selector=FedCBS(exploration=3)).save_checkpoint(path, initial_model())
    with pytest.raises(CheckpointError, match="exploration"):
        make_strategy(selector="fedcbs").load_checkpoint(path)


def test_start_goes_on_after_load_checkpoint_with_the_nodes_that_are_left(path):
    run(make_strategy(min_available_nodes=14), Federation(HISTOGRAMS), 2, checkpoint=path)
    strategy = make_strategy(min_available_nodes=14)
    result = strategy.start(Federation(HISTOGRAMS[:13]), strategy.load_checkpoint(path), 3)
    assert list(strategy.plans) == [3]
    assert first_array(result).sum() == pytest.approx(3)


def test_start_after_load_checkpoint_goes_on_from_the_saved_model(path):
    run(make_strategy(), Federation(HISTOGRAMS), 2, checkpoint=path)
    strategy = make_strategy()
    strategy.load_checkpoint(path)
    result = run(strategy, Federation(HISTOGRAMS), 3)
    assert first_array(result).sum() == pytest.approx(3)
    assert list(result.train_metrics_clientapp) == [1, 2, 3]


def test_a_finished_checkpoint_leaves_nothing_behind_for_the_next_run(path, warnings_logged):
    run(make_strategy(), Federation(HISTOGRAMS), 4, checkpoint=path)
    strategy = make_strategy()
    resumed = run(strategy, Federation(HISTOGRAMS), 2, checkpoint=path)
    assert first_array(resumed).sum() == pytest.approx(4)
    assert warnings_logged("past num_rounds=2")
    assert first_array(run(strategy, Federation(HISTOGRAMS), 3)).sum() == pytest.approx(3)


@pytest.mark.parametrize(("rounds", "last"), [(3, 3), (30, 10)])
def test_a_run_that_never_trains_fails_and_saves_nothing(path, rounds, last):
    grid = Federation(HISTOGRAMS)
    for partition in range(len(HISTOGRAMS)):
        grid.faults[partition, "train"] = lambda content: content["metrics"].pop("num-examples")
    with pytest.raises(FederationError, match=f"up to round {last}: .*no 'num-examples'"):
        run(make_strategy(), grid, rounds, checkpoint=path)
    assert not path.exists()


def test_a_path_may_start_at_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    strategy = make_strategy()
    run(strategy, Federation(HISTOGRAMS), 1, checkpoint="~/run.npz")
    strategy.save_checkpoint("~/run.npz", strategy.load_checkpoint("~/run.npz"))
    assert list(path.parent.iterdir()) == [path]


def test_metrics_are_saved_as_plain_numbers_or_not_at_all(path):
    def start(rounds, metrics):
        options = {"evaluate_fn": lambda *_: metrics, "checkpoint": path}
        return make_strategy().start(Federation(HISTOGRAMS), initial_model(), rounds, **options)

    start(1, {"accuracy": np.float32(0.5), "by-class": np.arange(2)})
    with pytest.raises(TypeError, match="str"):
        start(2, {"verdict": "good"})
    assert start(2, None).evaluate_metrics_serverapp[1] == {"accuracy": 0.5, "by-class": [0, 1]}


def test_a_resume_in_the_midst_of_failures_and_restarts_equals_an_unbroken_run(path):
    def stormy(stops):
        plans = {}
        for id_seed, stop in enumerate(stops):
            grid, strategy = Federation(HISTOGRAMS, id_seed=id_seed), make_strategy()

            def set_faults(number, grid=grid):
                dice = np.random.default_rng(number).random(len(HISTOGRAMS))
                fails = (dice < 0.3) | (np.arange(len(dice)) < 3) | (20 <= number < 25)
                grid.faults = {(k, "train"): SILENT for k in np.flatnonzero(fails)}
                if number == 45:
                    grid.restart(0)

            set_faults(max(plans, default=0))
            run(strategy, grid, stop, set_faults, checkpoint=path)
            plans |= cohorts(strategy)
        path.unlink()
        return plans

    assert stormy([7, 22, 40, 60]) == stormy([60])


def test_a_second_run_on_the_same_file_is_refused(path):
    def intrude(number):
        for file in path.parent.iterdir():
            file.read_bytes()  # as a backup would, which must not end the lock
        with pytest.raises(CheckpointError, match="in use by another run"):
            run(make_strategy(), Federation(HISTOGRAMS), 9, checkpoint=path)
        with pytest.raises(CheckpointError, match="in use by another run"):
            make_strategy().save_checkpoint(path, initial_model())
        strategy.save_checkpoint(path, initial_model())  # the run's own callback may

    strategy = make_strategy()
    run(strategy, Federation(HISTOGRAMS), 2, intrude, checkpoint=path)
    assert make_strategy().load_checkpoint(path)["0"].numpy().sum() == pytest.approx(2)
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_in_the_midst_of_saving_leaves_nothing_in_the_next_runs_way(path):
    call = f"troubled_run('FedAvg', 3, 1, checkpoint={str(path)!r})"
    kill = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)"
    script = f"from core.test_checkpoint import troubled_run; {kill}; {call}"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert killed.returncode == -9
    backup = path.with_name(f".{path.name}.previous")
    backup.touch()
    troubled_run("FedAvg", 1, 1, checkpoint=path)
    assert set(path.parent.iterdir()) == {path, backup}


@pytest.mark.parametrize("name", ["file/run.npz", "folder", "n" * 250])
def test_a_path_that_cannot_be_written_fails_before_round_1(name, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    grid = Federation(HISTOGRAMS)
    with pytest.raises(CheckpointError, match="cannot be written"):
        run(make_strategy(), grid, 1, checkpoint=tmp_path / name)
    assert not grid.exchanges


def test_the_file_holds_neither_zeros_nor_bulky_history(path):
    histograms = [np.bincount([k, 49_999]) for k in range(20)]
    run(make_strategy(num_classes=50_000), Federation(histograms), 1, checkpoint=path)
    assert path.stat().st_size < 70_000
    path.unlink()
    run(make_strategy(), Federation(HISTOGRAMS), 200, checkpoint=path)
    assert path.stat().st_size < 20_000
