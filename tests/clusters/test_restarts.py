"""A real torchrun that starts the job again after a rank is killed."""

import sys

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import write_script

pytestmark = pytest.mark.slow
SCRIPT = """
import os, signal, torch, safeddp

def main_worker(local_rank):
    torch.manual_seed(0)
    size, attempt = safeddp.context().world_size, os.environ.get("TORCHELASTIC_RESTART_COUNT")
    loader = safeddp.train_loader(torch.randn(16, 3).double(), 4 // size)
    model = safeddp.prepare(torch.nn.Linear(3, 1).double())
    optimizer, steps = torch.optim.Adam(model.parameters(), 0.1), 0
    state, last = {"model": model, "optimizer": optimizer, "loader": loader}, f"last{size}.pt"
    if os.path.exists(last):
        safeddp.load_checkpoint(last, into=state)
    for epoch in range(loader.epoch, 2):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            steps += 1
            safeddp.save_checkpoint(last, {**state, "steps": steps, "attempt": attempt}, collective=True)
            if (size, attempt, local_rank, steps) == (2, "0", 1, 3):
                os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    safeddp.launch(main_worker)
"""


@pytest.mark.slow
def test_the_job_resumes_and_ends_as_one_process_that_never_stopped(nodes, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    alone = nodes[1].start(sys.executable, script)
    nodes[0].run(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", script)
    assert alone.wait(100) == 0
    expected, resumed = (torch.load(tmp_path / f"last{size}.pt") for size in (1, 2))
    assert (expected["steps"], resumed["steps"], resumed["attempt"]) == (8, 5, "1")
    assert_close(resumed["model"], expected["model"], atol=1e-9, rtol=0)
