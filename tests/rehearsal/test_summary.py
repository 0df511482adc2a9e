"""The cause and the place that a rehearsal's summary gives for an error."""

import re
import runpy
import traceback

import pytest
import torch

from safeddp import WorkerError
from safeddp.patching import registry
from safeddp.rehearsal import findings, groups, virtual_cuda
from safeddp.utils import messages
from tests.helpers import write_script


def fault(folder, error):
    findings.record_error(str(folder), error)
    return findings.read(str(folder))[-1]


def from_rank(function):
    """Return the error that `launch` raises when a rank's `function` fails."""
    try:
        function()
    except Exception as error:
        return WorkerError(f"Rank 1 raised {type(error).__name__}.\n\n{traceback.format_exc()}".rstrip(), 1)


def wrapping(function, text):
    try:
        function()
    except Exception as error:
        raise RuntimeError(text) from error


def look_up():
    return {}["imgae"]


def test_the_root_cause_comes_first_with_its_own_line(tmp_path):
    found = fault(tmp_path, from_rank(lambda: wrapping(lambda: wrapping(look_up, "inner"), "outer\nmore")))
    assert found.text == (
        "Rank 1 raised RuntimeError. Root cause: KeyError: 'imgae'\nRaised from it: RuntimeError: outer\nmore"
    )
    assert found.place.endswith('in look_up    return {}["imgae"]')


def test_an_exception_that_was_only_being_handled_is_not_blamed(tmp_path):
    def fall_back():
        try:
            look_up()
        except KeyError:
            int("one")

    found = fault(tmp_path, from_rank(fall_back))
    assert found.text.startswith("Rank 1 raised ValueError. ValueError: invalid literal")
    assert "KeyError" not in found.text
    assert found.place.endswith('int("one")')


class Cases:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        wrapping(lambda: torch.ones(2).item(), "a transform failed")


@pytest.mark.internals
def test_the_root_cause_in_a_loader_worker(tmp_path):
    loader = torch.utils.data.DataLoader(Cases(), num_workers=1, multiprocessing_context="fork")
    error = from_rank(lambda: wrapping(lambda: list(loader), "outer"))
    found = fault(tmp_path, error)
    assert found.text.endswith("2 elements cannot be converted to Scalar\nRaised from it: RuntimeError: outer")
    assert found.place.endswith('in <lambda>    wrapping(lambda: torch.ones(2).item(), "a transform failed")')


def capturable_step():
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    torch.optim.Adam([weight], capturable=True).step()


def assert_on_gpu():
    assert torch.ones(1).device.type == "cuda"


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (capturable_step, "limit"),
        (assert_on_gpu, "limit"),
        (lambda: virtual_cuda.Stream().cuda_stream, "limit"),
        (lambda: torch.cudnn_grid_sampler(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 2)), "limit"),
        (lambda: virtual_cuda.VirtualGPU().uuid, "limit"),
        (lambda: torch.cuda.memory.reset_accumulated_memory_stats(), "limit"),
        (lambda: __import__("apex"), "limit"),
        (lambda: virtual_cuda.VirtualGPU().total_mem, "fault"),
        (lambda: __import__("apexx"), "fault"),
        (lambda: torch.device("cuda:first"), "fault"),
        (lambda: torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1).half()), "fault"),
    ],
)
def test_only_what_needs_a_real_gpu_is_a_limit(tmp_path, function, kind):
    assert fault(tmp_path, from_rank(function)).kind == kind


def test_the_checks_that_a_short_rehearsal_may_miss_are_named():
    named = [re.findall(r"\w+_(?:check|warning)", str(findings.about_steps(steps, []))) for steps in (1, 7, 8)]
    assert named == [["same_batch_check", "set_epoch_warning", "padding_warning"], ["same_batch_check"], []]
    assert set(named[0]) <= set(registry.NAMES)


def test_a_syntax_error_has_its_line(tmp_path):
    script = write_script(tmp_path, "def train(:\n")
    found = fault(tmp_path, from_rank(lambda: runpy.run_path(str(script))))
    assert found.place == "train.py:1 in <module>    def train(:"
    assert "SyntaxError" in found.text


def test_a_crash_lists_its_frames_the_other_way_round(tmp_path):
    text = (
        'Rank 0 crashed.\n\nThread (most recent call first):\n  File "b.py", line 2 in step\n  File "a.py", line 1 in f'
    )
    assert fault(tmp_path, WorkerError(text, 0))[:3] == ("fault", "b.py:2 in step", "Rank 0 crashed.")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train.py @accelerate/a.py @torch/b.py", "train.py:1 in f"),
        ("@tool/a.py train.py <string> @monai/b.py", "train.py:1 in f"),
        ("<string> stub @nnunet/run.py @nnunet/a.py @numpy/b.py", "a.py:1 in f (installed package nnunet)"),
        ("stub @hydra/main.py @trainer/a.py @torch/b.py", "a.py:1 in f (installed package trainer)"),
        ("@monai/__main__.py @fire/core.py @monai/a.py <string>", "a.py:1 in f (installed package monai)"),
        ("@monai/__main__.py @fire/core.py <string> net.py @torch/b.py", "net.py:1 in f"),
        ("<string> stub @fire/core.py @torch/b.py", ""),
    ],
)
def test_which_line_is_shown(tmp_path, files, expected):
    stub = write_script(tmp_path, "from a import main\nif __name__ == '__main__':\n    sys.exit(main())\n", "stub")
    paths = files.replace("@", "/env/lib/python3/site-packages/").replace("stub", str(stub)).split()
    assert messages.describe_stack([messages.Line(path, 1, "f") for path in paths]) == expected


def test_a_warning_skips_installed_tools_and_evaluated_text():
    tool = compile("eval('user_line()')", "/env/site-packages/tool/a.py", "eval")
    assert "test_summary.py" in eval(tool, {"user_line": messages.user_line})


def test_a_scripts_own_address_is_never_used():
    assert groups.on_loopback("tcp://node7:2345?rank=1") == "tcp://127.0.0.1:2345?rank=1"
    assert [groups.on_loopback(each) for each in (None, "env://", "file:///a")] == [None, "env://", "file:///a"]
