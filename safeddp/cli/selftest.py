"""The doctor's real job: two ranks train a step, and use the transport, the cache and the monitor."""

import copy
import importlib
import json
import os
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

import safeddp
from safeddp.cli import run
from safeddp.patching import protections, registry

OPTIONAL = {"metric_states": "torchmetrics", "ignite_rank": "ignite.distributed"}
KEPT_BATCHES = 24


def _states(broken: dict[str, str]) -> dict[str, str]:
    absent = set()
    for name, module in OPTIONAL.items():  # their entries wait for the import
        try:
            importlib.import_module(module)
        except ImportError:
            absent.add(name)
    run.take_over_spawn()
    broken.update(protections.unavailable())

    def state(name: str) -> str:
        if name in registry.disabled():
            return "switched off"
        if name not in protections.applied() or name in broken:
            return "broken"
        return "not needed" if name in absent else "works"

    return {name: state(name) for name in registry.NAMES}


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


def _transport_works() -> bool:
    """Kept batches must cost no descriptors. torch's own cost one each."""
    cases, process = torch.arange(KEPT_BATCHES)[:, None].repeat(1, 20_000), psutil.Process()
    batches = iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(cases), num_workers=1))
    before = process.num_fds()
    kept = [next(batches)[0] for _ in cases]
    return process.num_fds() - before < KEPT_BATCHES / 2 and torch.equal(torch.cat(kept), cases)


def _who_loads(case: int) -> int:
    return os.getpid()


def _cache_is_shared() -> bool:
    """Each rank must read items that the other has computed."""
    from monai.transforms import Lambda

    cache = safeddp.SharedCacheDataset(range(4), Lambda(_who_loads, track_meta=False), progress=False)
    return len({cache[index] for index in range(4)}) == 2


def _worker(local_rank: int, answer: str) -> None:
    _train_a_step()
    safeddp.should_stop()
    safeddp.train_loader(range(2))
    broken = {} if _transport_works() else {"batch_transport": "kept batches cost descriptors."}
    found: dict[str, Any] = {"shared_cache": "works" if _cache_is_shared() else "one copy for each rank"}
    found["devices"] = " ".join(safeddp.gather([str(safeddp.context().device)]))
    if local_rank == 0:
        found["protections"] = _states(broken)
        found["reasons"] = {name: text for name, text in broken.items() if found["protections"][name] == "broken"}
        Path(answer).write_text(json.dumps(found))
    group: Any = dist.new_group(backend="gloo")
    dist.barrier(group)
    # A desync that the monitor must end the job for. Unseen, it only gives a wrong sum.
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if local_rank else torch.float32), group=group)


def main(answer: str) -> None:
    began, backend = time.monotonic(), "nccl" if torch.cuda.device_count() > 1 else "gloo"
    try:
        safeddp.launch(_worker, (answer,), nprocs=2, backend=backend, timeout=120)
        is_reported = False
    except safeddp.DesyncError as error:
        if "int32[1]" not in str(error):
            raise
        is_reported = True
    found = {"passed": True, "backend": backend, **json.loads(Path(answer).read_text())}
    if not is_reported and found["protections"]["desync_monitor"] == "works":
        found["protections"]["desync_monitor"] = "broken"
        found["reasons"]["desync_monitor"] = "it did not report a desync."
    Path(answer).write_text(json.dumps({**found, "seconds": round(time.monotonic() - began, 1)}))
