"""The doctor's real job: two ranks train a step, which is compared with one process."""

import copy
import json
import time
from pathlib import Path

import torch
from torch import nn

import safeddp
from safeddp.patching import protections


def _train_a_step() -> None:
    from monai.data import MetaTensor

    torch.manual_seed(0)
    cases = torch.randn(5, 2, 4, dtype=torch.float64)
    alone = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True)).double()
    model = safeddp.prepare(copy.deepcopy(alone))
    (batch,) = safeddp.eval_loader([MetaTensor(case) for case in cases], batch_size=3, num_workers=1)
    output = model(batch)
    (2 * output.square().sum()).backward()  # DDP averages over the two ranks
    expected = alone(cases)
    expected.square().sum().backward()
    torch.testing.assert_close(safeddp.gather(output.detach()).cpu(), expected.detach())
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, check_device=False)


def _worker(local_rank: int) -> tuple[str, dict[str, str]]:
    _train_a_step()
    return str(safeddp.context().device), protections.unavailable()


def main(answer: str) -> None:
    began, backend = time.monotonic(), "nccl" if torch.cuda.device_count() > 1 else "gloo"
    devices, unavailable = zip(*safeddp.launch(_worker, nprocs=2, backend=backend, timeout=120), strict=True)
    found = {"passed": True, "backend": backend, "devices": " ".join(devices), "unavailable": unavailable[0]}
    Path(answer).write_text(json.dumps({**found, "seconds": round(time.monotonic() - began, 1)}))
