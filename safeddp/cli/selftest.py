"""The doctor's real job: two ranks load MetaTensors through a worker and train a step, as one process would."""

import copy
import importlib
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import safeddp
from safeddp import messages, patches, protections
from safeddp.cli import run

OPTIONAL = {"metric_states": "torchmetrics", "ignite_rank": "ignite.distributed"}


def _states(heard: list[str]) -> dict[str, str]:
    absent = set()
    for name, module in OPTIONAL.items():  # their entries wait for the import
        try:
            importlib.import_module(module)
        except ImportError:
            absent.add(name)
    run.take_over_spawn()

    def state(name: str) -> str:
        if name in protections.disabled():
            return "switched off"
        if name not in patches.applied() or any(f"{name!r} is off" in text for text in heard):
            return "broken"
        return "not needed" if name in absent else "works"

    return {name: state(name) for name in protections.TABLE}


def _worker(local_rank: int) -> dict[str, Any]:
    heard: list[str] = []
    messages.listeners.append(lambda place, text: heard.append(text))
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
    safeddp.should_stop()
    return {"device": str(safeddp.context().device), "protections": _states(heard) if local_rank == 0 else {}}


def main(answer: str) -> None:
    began, backend = time.monotonic(), "nccl" if torch.cuda.device_count() > 1 else "gloo"
    results = safeddp.launch(_worker, nprocs=2, backend=backend, timeout=120)
    found = {"passed": True, "backend": backend, "devices": " ".join(each["device"] for each in results)}
    found.update(seconds=round(time.monotonic() - began, 1), protections=results[0]["protections"])
    Path(answer).write_text(json.dumps(found))
