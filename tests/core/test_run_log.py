"""Each round is in the log once, whatever happens, and nobody else's log is touched."""

import json
import shutil

import numpy as np
import pytest
from federation import GONE, Federation, initial_model, make_strategy, one_class_each, play, run
from flwr.app import MetricRecord
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg
from test_legacy import Client, run_legacy

from flwr_kldselect import FederationError


class KilledError(Exception):
    pass


def killed_in(number):
    """on_round comes after the round's line, and before its checkpoint."""

    def on_round(report):
        if report.server_round == number:
            raise KilledError

    return on_round


@pytest.fixture
def log(tmp_path):
    return tmp_path / "logs" / "run.jsonl"


def start(rounds, options=None, **arguments):
    return run(make_strategy(**(options or {})), Federation(one_class_each(8)), rounds, **arguments)


def lines_of(log):
    return [json.loads(text, parse_constant=pytest.fail) for text in log.read_text().splitlines()]


def numbers(log):
    return [line["round"] for line in lines_of(log)[1:]]


def test_a_line_has_the_plan_the_outcome_and_the_apps_metrics(log):
    grid, seen = Federation(one_class_each(4)), []
    grid.faults[2, "train"] = GONE
    strategy = make_strategy(FedAvg(), round_deadline=1e-5)
    strategy.start(
        grid,
        initial_model(),
        2,
        evaluate_fn=lambda number, _: MetricRecord({"auc": [number / 2, np.nan]}),
        on_round=lambda _: seen.append(numbers(log)),
        log=str(log),
    )
    header, first, second = lines_of(log)
    assert seen == [[1], [1, 2]]
    assert (header["format"], header["settings"]["round_deadline"]) == (2, 1e-5)
    assert second == {
        **strategy.plans[2].to_dict(),
        "late": second["late"],
        "evaluation_failures": {},
    }
    assert sorted(first["late"]) == ["0", "1", "3"]
    assert "unavailable" in first["outcomes"][first["clients"].index("2")]["cause"]
    assert first["initial_metrics"] == {"auc": [0, None]}
    assert first["server_metrics"] == {"auc": [0.5, None]}
    assert first["train_metrics"]["train_loss"] == first["evaluate_metrics"]["share-seen"] == 1
    assert [*first["federation"].values()] == [4, [20] * 4, [1] * 4, 0, {}]
    assert list(log.parent.iterdir()) == [log]


@pytest.mark.parametrize("torn", [b"", b'{"round":9,"cli'])
@pytest.mark.parametrize("number", [1, 2, 4])
def test_a_kill_leaves_each_round_once(log, tmp_path, number, torn):
    files = {"log": log, "checkpoint": tmp_path / "run.npz"}
    with pytest.raises(KilledError):
        start(4, on_round=killed_in(number), **files)
    log.write_bytes(log.read_bytes() + torn)
    start(4, **files)
    start(4, **files)
    start(4, log=tmp_path / "unbroken.jsonl")
    resumed, unbroken = (lines_of(path)[1:] for path in (log, tmp_path / "unbroken.jsonl"))
    assert [(x["round"], x["clients"]) for x in resumed] == [
        (x["round"], x["clients"]) for x in unbroken
    ]


def test_a_run_may_move_and_go_without_its_log_for_a_while(log, tmp_path):
    start(1, checkpoint=log.with_suffix(".npz"))
    with pytest.raises(KilledError):
        start(3, checkpoint=log.with_suffix(".npz"), log=log, on_round=killed_in(2))
    start(3, checkpoint=log.with_suffix(".npz"), log=log)
    moved = shutil.move(log.parent, tmp_path / "moved") / log.name
    start(4, checkpoint=moved.with_suffix(".npz"))
    start(5, checkpoint=moved.with_suffix(".npz"), log=moved)
    assert numbers(moved) == [2, 3, 5]


@pytest.mark.parametrize("first", [None, "a.npz"])
@pytest.mark.parametrize("second", [None, "b.npz", "resumed.npz"])
@pytest.mark.parametrize("rounds", [1, 3])
def test_another_runs_log_is_refused_before_anything_runs(log, tmp_path, first, second, rounds):
    start(1, checkpoint=tmp_path / "resumed.npz", log=tmp_path / "other.jsonl")
    start(rounds, log=log, checkpoint=first and tmp_path / first)
    before = log.read_bytes()
    with pytest.raises(FileExistsError, match=r"run\.jsonl belongs to another run"):
        start(3, log=log, checkpoint=second and tmp_path / second, after_round=pytest.fail)
    assert log.read_bytes() == before


def test_a_log_outlives_its_checkpoint(log, tmp_path):
    start(2, log=log, checkpoint=tmp_path / "run.npz")
    (tmp_path / "run.npz").unlink()
    with pytest.raises(FileExistsError):
        start(2, log=log, checkpoint=tmp_path / "run.npz")
    assert numbers(log) == [1, 2]


def test_a_branch_from_an_earlier_checkpoint_needs_a_log_of_its_own(log, tmp_path):
    own, copy = tmp_path / "run.npz", tmp_path / "best.npz"
    start(1, log=log, checkpoint=own)
    shutil.copy(own, copy)
    start(4, log=log, checkpoint=own)
    with pytest.raises(FileExistsError, match="goes on for 3 rounds past this copy"):
        start(2, log=log, checkpoint=copy)
    assert numbers(log) == [1, 2, 3, 4]
    shutil.copy(copy, own)  # the run itself is taken back
    with pytest.raises(FileExistsError, match="goes on for 3 rounds past this copy"):
        start(2, log=log, checkpoint=own)
    assert numbers(log) == [1, 2, 3, 4]


EDITS = {
    "saved anew": lambda text, _: text,
    "for Windows": lambda text, _: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip(),
    "an earlier copy": lambda _, earlier: earlier,
    "emptied": lambda *_: b"",
}


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("number", [3, 5])
@pytest.mark.parametrize("edit", EDITS)
def test_an_editor_costs_no_line(log, edit, number, in_place):
    seen = []

    def on_round(report):
        seen.append(log.read_bytes())
        if report.server_round == number:
            draft = log if in_place else log.with_name("draft")
            draft.write_bytes(EDITS[edit](seen[-1], seen[0]))
            draft.replace(log)

    start(5, log=log, on_round=on_round)
    assert numbers(log) == [1, 2, 3, 4, 5]
    assert list(log.parent.iterdir()) == [log]


def test_what_was_typed_into_the_log_is_kept_beside_it(log):
    start(3, log=log, after_round=lambda number: number == 2 and log.write_text("my notes"))
    [aside] = log.parent.glob("*.edited-*")
    assert (numbers(log), aside.read_text()) == ([1, 2, 3], "my notes")


def test_a_log_that_an_editor_saved_between_runs_goes_on(log, tmp_path):
    start(2, log=log, checkpoint=tmp_path / "c")
    log.write_bytes(EDITS["for Windows"](log.read_bytes(), b""))
    start(3, log=log, checkpoint=tmp_path / "c")
    assert numbers(log) == [1, 2, 3]


def test_lines_that_could_not_be_written_come_back_from_the_checkpoint(log, tmp_path):
    def take_the_disk_away(report):
        if report.server_round == 1:
            log.parent.rename(tmp_path / "away")
            log.parent.touch()

    start(3, log=log, checkpoint=tmp_path / "c", on_round=take_the_disk_away)
    log.parent.unlink()
    (tmp_path / "away").rename(log.parent)
    start(4, log=log, checkpoint=tmp_path / "c")
    assert numbers(log) == [1, 2, 3, 4]


def test_a_checkpoint_saved_in_evaluate_fn_is_not_ahead_of_the_log(log, tmp_path):
    strategy, files = make_strategy(), {"log": log, "checkpoint": tmp_path / "run.npz"}

    def save(number):
        if number:
            strategy.save_checkpoint(files["checkpoint"], initial_model())
        if number == 2:
            raise KilledError

    with pytest.raises(KilledError):
        run(strategy, Federation(one_class_each(8)), 3, save, **files)
    start(3, **files)
    assert numbers(log) == [1, 2, 3]
    assert "federation" in lines_of(log)[1]
    assert log.stat().st_mode & 0o077 == 0


def test_a_run_that_is_going_keeps_its_log(log):
    def intrude(_):
        with pytest.raises(FileExistsError):
            start(1, log=log)

    start(2, log=log, after_round=intrude)
    assert numbers(log) == [1, 2]


def test_a_start_that_never_got_going_can_be_tried_again(log, tmp_path):
    files = {"log": log, "checkpoint": tmp_path / "run.npz"}
    with pytest.raises(FederationError):
        run(make_strategy(), Federation([]), 2, log=log)
    grid = Federation(one_class_each(4))
    grid.faults = {(k, "train"): GONE for k in range(4)}
    with pytest.raises(FederationError):
        run(make_strategy(), grid, 3, **files)
    assert [line["status"] for line in lines_of(log)[1:]] == ["failed"] * 3
    start(2, **files)
    assert [line["status"] for line in lines_of(log)[1:]] == ["trained"] * 2


@pytest.mark.parametrize("content", [b"my notes\n", b"{}\n", b"[1]", b"\xff\xfe\x00", b"\n1"])
def test_a_file_that_is_no_log_is_left_alone(tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    with pytest.raises(FileExistsError, match="is not a run log"):
        start(1, log=path)
    assert path.read_bytes() == content


def test_a_path_that_cannot_be_a_log_is_refused(tmp_path):
    with pytest.raises(OSError, match="it is a folder"):
        start(1, log=tmp_path)
    with pytest.raises(TypeError, match="log must be a file's path"):
        start(1, log=True)
    with pytest.raises(ValueError, match="two files"):
        start(1, log=tmp_path / "a", checkpoint=tmp_path / "a")


@pytest.mark.parametrize("freed_in", [3, 5])
@pytest.mark.parametrize("room", [1, 3000])
def test_a_full_disk_costs_neither_the_run_nor_a_line(log, tmp_path, room, freed_in, capsys):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_or_free(report):
        size = room if report.server_round < freed_in else limits[0]
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))

    try:
        start(5, log=log, checkpoint=tmp_path / "c", on_round=fill_or_free)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert make_strategy().load_checkpoint(tmp_path / "c")["0"].numpy().sum() == pytest.approx(5)
    assert numbers(log) == [1, 2, 3, 4, 5]
    assert list(log.parent.iterdir()) == [log]


def test_the_constructors_log_is_written_by_start_alone(log, warnings_logged):
    play(make_strategy(log=log), Federation(one_class_each(4)), 1)
    assert warnings_logged("only start() writes the log")
    start(2, {"log": log})
    assert numbers(log) == [1, 2]
    assert len(warnings_logged("only start()")) == 1


@pytest.mark.parametrize("fraction", [0.0, 1.0])
def test_the_legacy_strategy_writes_the_same_lines(log, tmp_path, fraction):
    wrapped = {
        "fraction_evaluate": fraction,
        "evaluate_fn": lambda number, *_: (1 / (1 + number), {"accuracy": number, "by": "me"}),
        "fit_metrics_aggregation_fn": lambda pairs: {"replies": len(pairs)},
    }
    run_legacy(one_class_each(8), 3, wrapped=wrapped, log=log)
    start(3, log=tmp_path / "new.jsonl")
    lines, expected = lines_of(log)[1:], lines_of(tmp_path / "new.jsonl")[1:]
    assert [(x["clients"], x["quotas"]) for x in lines] == [
        (x["clients"], x["quotas"]) for x in expected
    ]
    assert lines[0]["initial_metrics"] == {"loss": 1, "accuracy": 0, "by": "me"}
    assert lines[2]["server_metrics"] == {"loss": 0.25, "accuracy": 3, "by": "me"}
    assert lines[2]["evaluate_metrics"] == ({"loss": 0} if fraction else {})
    assert lines[2]["train_metrics"]["replies"] == 4
    assert lines[2]["seconds"] > 0
    with pytest.raises(FileExistsError):
        run_legacy(one_class_each(8), 1, log=log)
    assert numbers(log) == [1, 2, 3]


def test_a_round_that_secagg_gives_up_is_logged(log):
    class Broken(Client):
        def fit(self, parameters, config):
            raise RuntimeError("down")

    secure = SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2)
    clients = dict.fromkeys(range(3), Broken)
    run_legacy(one_class_each(4), 1, clients=clients, secure=secure, min_clients=4, log=log)
    [line] = lines_of(log)[1:]
    assert (line["status"], "never aggregated" in line["cause"]) == ("failed", True)
