"""map_cases with `out`: files that are whole, and a run that goes on after any kill."""

import argparse
import contextlib
import datetime
import errno
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import Dataset, ImageDataset, MetaTensor
from monai.transforms import Compose, ScaleIntensity
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import failure, wait_until

pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]
FILES = Path(__file__).parent / "files"


@pytest.fixture
def cases(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    return [{"image": str(tmp_path / f"{name}.txt")} for name in "abc"]


class Predict:
    def __init__(self):
        self.seen = []

    def __call__(self, case, folder):
        name, text = Path(case["image"]).stem, Path(case["image"]).read_text()
        self.seen.append(name)
        (folder / "masks" / name).mkdir(parents=True)
        for file in f"{name}.nii", f"masks/{name}/1.dcm", f"masks/{name}/2.dcm":
            with open(folder / file, "w") as opened:
                opened.write(text), opened.flush(), opened.write("!")
        return {"text": text, "file": folder / f"{name}.nii"}


def run(cases, out, function=None, **options):
    options = {"resume": True, "depends_on": "v1", "progress": False, **options}
    return safeddp.map_cases(function or Predict(), cases, out=out, **options)


def redone(cases, out, **options):
    function = Predict()
    assert run(cases, out, function, **options) == expected(cases, out)
    return "".join(sorted(function.seen))


def expected(cases, out):
    return [
        {"text": Path(each["image"]).read_text(), "file": out / f"{Path(each['image']).stem}.nii"} for each in cases
    ]


def outputs(out):
    files = (each for each in out.rglob("*") if each.is_file() and ".safeddp" not in each.parts)
    return {str(each.relative_to(out)): each.read_text() for each in files}


def whole(cases):
    texts = {Path(each["image"]).stem: Path(each["image"]).read_text() + "!" for each in cases}
    return {
        file.format(name): text
        for name, text in texts.items()
        for file in ("{}.nii", "masks/{}/1.dcm", "masks/{}/2.dcm")
    }


def test_only_what_is_left_or_has_changed_is_done_again(cases, tmp_path):
    out = tmp_path / "out"
    assert [redone(each, out) for each in (cases[:2], cases[::-1], cases[1:], cases)] == ["ab", "c", "", ""]
    Path(cases[0]["image"]).write_text("new")
    (out / "masks/c/2.dcm").unlink()
    assert (redone(cases, out), outputs(out)) == ("ac", whole(cases))
    assert redone(cases, Path(shutil.move(out, tmp_path / "möved"))) == ""
    assert os.listdir(tmp_path / "möved/.safeddp/work") == []


def rich_result(case, folder):
    (folder / "mask.nii").write_text("mask")
    return {
        "arrays": (np.arange(200.0).reshape(2, 100)[:, ::2], np.float32(0.5), torch.empty(0, 2), torch.tensor(3)),
        "image": MetaTensor(torch.eye(3, dtype=torch.bfloat16).T, meta={"name": "scan"}),
        7: [None, True, float("inf"), "007", datetime.date(2020, 2, 29), f"{folder}/mask.nii"],
    }


def assert_rich(found, out):
    right = rich_result(None, out)
    assert_close([found["arrays"], found["image"].as_tensor()], [right["arrays"], right["image"].as_tensor()])
    assert (found[7], found["image"].meta["name"]) == (right[7], "scan")


def test_a_result_comes_back_as_it_was_at_first_and_on_resuming(tmp_path):
    for function in rich_result, abs:
        assert_rich(run(["case"], tmp_path, function)[0], tmp_path)


def test_records_of_format_1_open(tmp_path):
    shutil.copytree(FILES / "format_1", tmp_path / "out")
    depends_on = {"weights": torch.arange(3.0), "overlap": 0.25, "mode": "gaussian"}
    assert_rich(run([{"name": "case 1"}], tmp_path / "out", abs, depends_on=depends_on)[0], tmp_path / "out")


def test_other_weights_files_or_options_are_refused(cases, tmp_path):
    model, file, out = nn.BatchNorm1d(1), tmp_path / "fold.pt", tmp_path / "out"
    file.write_text("weights")
    args = argparse.Namespace(overlap=0.25, file=str(file), out=str(out))
    assert redone(cases, out, depends_on=[model, args]) == "abc"
    file.write_text("weights")
    assert redone(cases, out, depends_on=[safeddp.prepare(model), args]) == ""
    changes = {
        "depends_on[0]": lambda: model.running_mean.add_(1),
        "['overlap']": lambda: setattr(args, "overlap", 0.5),
        "['file']": lambda: file.write_text("weighty"),
    }
    for name, change in changes.items():
        change()
        assert name in failure(run, cases, out, depends_on=[model, args])
    assert "holds an earlier run" in failure(run, cases, out, resume=False)
    assert "depends_on[0] is a function" in failure(run, cases, out, depends_on=[whole])
    assert "does not exist" in failure(run, cases, out, depends_on=tmp_path / "absent.pt")
    (out / ".safeddp/run.json").write_text('{"version": 2}')
    assert "need a newer safeddp" in failure(run, cases, out)
    assert outputs(out) == whole(cases)


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.members = nn.Parameter(torch.ones(1)), {"folds": [nn.Linear(1, 1)]}


def test_so_are_other_members_of_an_ensemble_and_other_transforms(cases, tmp_path):
    out, ensemble = tmp_path / "out", Ensemble()
    given = lambda model, most: [model, Compose([ScaleIntensity(0, most)]), torch.device("cpu")]  # noqa: E731
    assert [redone(cases, out, depends_on=given(ensemble, 1)) for _ in range(2)] == ["abc", ""]
    assert "depends_on[0] differs" in failure(run, cases, out, depends_on=given(Ensemble(), 1))
    assert "depends_on[1] differs" in failure(run, cases, out, depends_on=given(ensemble, 2))


def test_a_changed_file_is_seen_in_a_subfolder_and_in_an_image_dataset(tmp_path):
    (file := tmp_path / "patient/anat/t1.npy").parent.mkdir(parents=True)
    np.save(tmp_path / "image.npy", np.zeros((2, 2)))
    for value in 1, 2:
        np.save(file, np.full((2, value), value))
        folders, images = [tmp_path / "patient"], ImageDataset([tmp_path / "image.npy"], [file])
        assert run(folders, tmp_path / "a", lambda case, _: np.load(case / "anat/t1.npy").max()) == [value]
        assert run(images, tmp_path / "b", lambda case, _: case[1].max().item()) == [value]


def test_a_column_of_one_row_a_relative_path_and_a_link_are_kept(tmp_path):
    def function(case, folder):
        (folder / "mask").write_text(case)
        (folder / "link").symlink_to(folder / "mask")
        return column, os.path.relpath(folder / "link")

    column = torch.arange(3.0)[None][:, 1]
    [(value, link)] = run(["text"], tmp_path, function, depends_on=column)
    assert (value.tolist(), Path(link).read_text()) == ([1], "text")


class Reordered(Dataset):
    def __getitem__(self, index):
        return self.data[-1 - index]


class Anonymous:
    def __init__(self):
        self.names = ["a", "b"]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("dataset", [["a", "b", "a"], Anonymous(), Reordered(["a", "b"])])
def test_cases_that_cannot_be_told_apart_run_but_cannot_resume(tmp_path, dataset):
    assert "cannot be told apart" in failure(run, dataset, tmp_path, lambda case, _: case)
    assert run(dataset, tmp_path, lambda case, _: case, resume=False) == [dataset[each] for each in range(len(dataset))]


def writes(case, folder):
    (folder / case[1]).write_text(case[0])
    return case[0]


def test_no_file_is_replaced_that_is_another_cases_or_the_users(tmp_path, two_ranks):
    (tmp_path / "mine").write_text("by hand")
    assert "which no run of map_cases() wrote" in failure(run, [("a", "mine")], tmp_path, writes)
    for found in two_ranks(failure, run, [("a", "same"), ("b", "same")], tmp_path, writes):
        assert ("1 of 2 cases failed" in found, "writes same, and so does the case" in found) == (True, True)
    before = outputs(tmp_path)
    assert "so does the case" in failure(run, [("a", "same"), ("b", "same")], tmp_path, writes)
    assert outputs(tmp_path) == before
    assert before["mine"] == "by hand"


def test_a_result_never_stands_beside_another_cases_file(tmp_path):
    for name in "aba":
        assert (run([(name, "mask")], tmp_path, writes), outputs(tmp_path)) == ([name], {"mask": name})


def test_a_case_that_is_done_again_leaves_none_of_its_old_files(cases, tmp_path):
    def function(case, folder):
        (folder / Path(case["image"]).read_text()).touch()

    for text in "old", "newer":
        Path(cases[0]["image"]).write_text(text)
        run(cases[:1], tmp_path / "out", function)
        assert outputs(tmp_path / "out") == {text: ""}


def test_a_damaged_record_is_done_again(cases, tmp_path):
    run(cases, out := tmp_path / "out")
    record = next((out / ".safeddp/done").iterdir())
    record.write_bytes(record.read_bytes()[:-1])
    assert len(redone(cases, out)) == 1


def forked(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args, daemon=True)
    process.start()
    return process


def run_until(moment, fault, cases, out):
    """A fault comes just before that call to the file system."""
    calls = itertools.count()

    def hook(event, args):
        is_ours = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and str(out) in str(args[0])
        if is_ours and (number := next(calls)) >= moment:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if number < moment + 4 and event not in ("os.remove", "os.rmdir"):
                raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)
    with contextlib.suppress(OSError, safeddp.SafeDDPError):
        run(cases, out)
    os._exit(int(next(calls) > moment))


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("is_second_run", [False, True])
def test_a_fault_at_any_moment_leaves_nothing_partial_and_the_same_call_finishes(cases, tmp_path, fault, is_second_run):
    cases, earlier, start = cases[:2], {}, tmp_path / "start"
    start.mkdir()
    if is_second_run:
        run(cases, start)
        earlier = outputs(start)
        Path(cases[0]["image"]).write_text("changed")
    for moment in itertools.count():
        out = Path(shutil.copytree(start, tmp_path / f"out{moment}"))
        (process := forked(run_until, moment, fault, cases, out)).join(30)
        found = outputs(out)
        assert found.items() <= whole(cases).items() | earlier.items()
        assert {len(os.listdir(each)) for each in out.glob("masks/*")} <= {2}
        redone(cases, out)
        assert outputs(out) == whole(cases)
        if process.exitcode == 0:
            break
    assert moment > 20


def test_a_case_that_killed_the_last_run_goes_last(cases, tmp_path):
    forked(run, cases, tmp_path / "out", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).join(30)
    run(cases, tmp_path / "out", function := Predict())
    assert function.seen == ["b", "c", "a"]


@pytest.mark.parametrize("is_on_this_node", [True, False])
def test_of_two_jobs_in_one_folder_only_one_writes(cases, tmp_path, is_on_this_node):
    out, begun, go_on = (tmp_path / name for name in ("out", "begun", "go on"))

    def slow(case, folder):
        begun.touch()
        wait_until(go_on.exists)
        return {**Predict()(case, folder), "text": "of the first job"}

    def first_job():
        if not is_on_this_node:
            sys.modules["safeddp.inference.records"].pid_namespace = lambda: "elsewhere"
        (tmp_path / "first").write_text(failure(run, cases, out, slow))

    run([], tmp_path / "for the import")
    first = forked(first_job)
    wait_until(begun.exists)
    second = failure(run, cases, out)
    go_on.touch()
    first.join(30)
    refused, finished = (second, (tmp_path / "first").read_text())[:: 1 if is_on_this_node else -1]
    assert ("Another job" in refused, finished, outputs(out)) == (True, "no error", whole(cases))
    assert {each["text"] == "of the first job" for each in run(cases, out)} == {is_on_this_node}


def killed_at_random(rank, cases, out, seed):
    draws, predict = random.Random(seed), Predict()
    victim, moment, calls = draws.randrange(safeddp.context().world_size), draws.randrange(90), itertools.count()

    def hook(event, args):
        if rank == victim and args and str(out) in str(args[0])[:999] and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    if seed is not None:
        sys.addaudithook(lambda event, args: event.startswith(("open", "os.")) and hook(event, args))
    return run(cases, out, lambda *args: time.sleep(0.01) or predict(*args))


@pytest.mark.slow
@pytest.mark.preloaded("monai")
def test_jobs_of_any_size_that_lose_a_rank_add_up_to_one_whole_run(tmp_path):
    cases, out = [{"image": str(tmp_path / f"{index}.txt")} for index in range(150)], tmp_path / "out"
    for index, case in enumerate(cases):
        Path(case["image"]).write_text(str(index))
    for seed in range(12):
        with pytest.raises(safeddp.WorkerError, match="SIGKILL"):
            safeddp.launch(killed_at_random, (cases, out, seed), nprocs=1 + seed % 3)
        assert outputs(out).items() <= whole(cases).items()
    assert json.loads((out / ".safeddp/run.json").read_text())["version"] == 1
    assert 0 < len(outputs(out)) < len(whole(cases))
    assert safeddp.launch(killed_at_random, (cases, out, None), nprocs=2) == [expected(cases, out)] * 2
    assert outputs(out) == whole(cases)
