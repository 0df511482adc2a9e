"""A WorkerError carries the rank's own exception."""

import threading

import pytest
import torch

from safeddp.distributed.job_errors import failure_of
from safeddp.utils import pickling
from tests.helpers import run_python, write_script

SWEEP = """
import safeddp

class Pruned(Exception):
    def __init__(self, epoch, score):
        super().__init__(f"pruned at {epoch}")
        self.score = score

def main_worker(rank):
    with safeddp.main_first():
        raise Pruned(3, 0.5)

if __name__ == "__main__":
    try:
        safeddp.launch(main_worker, nprocs=2)
    except safeddp.WorkerError as error:
        cause = error.__cause__
        print("found", error.rank, isinstance(cause, Pruned), cause, cause.score)
"""


@pytest.mark.preloaded
@pytest.mark.internals
def test_a_sweep_catches_the_scripts_own_signal(tmp_path):
    status, output = run_python(write_script(tmp_path, SWEEP))
    assert (status, "found 0 True pruned at 3 0.5" in output) == (0, True), output


@pytest.mark.preloaded
def test_so_does_one_whose_task_is_the_rank(tmp_path):
    as_torchrun = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    status, output = run_python(write_script(tmp_path, SWEEP.replace(", nprocs=2", "")), env=as_torchrun)
    assert (status, "found 0 True pruned at 3 0.5" in output) == (0, True), output


def sent(error):
    return failure_of(error)._replace(exception=pickling.dump_exception(error)).error(1)


def test_what_can_be_sent_arrives_whole_and_the_rest_as_text():
    class Local(KeyError):  # as in a notebook
        pass

    assert type(sent(Local("a")).__cause__) is Local
    assert sent(FileNotFoundError(2, "gone", "scan.nii")).__cause__.filename == "scan.nii"
    assert sent(ValueError(torch.ones(2))).__cause__.args[0].tolist() == [1, 1]
    error = sent(ValueError("locked", threading.Lock()))
    assert (error.__cause__, "ValueError: ('locked'" in str(error)) == (None, True)
