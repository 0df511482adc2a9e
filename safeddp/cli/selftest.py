"""The doctor's real job: two ranks run each CUDA branch, and compare it with one process on the CPU in float64."""

import copy
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import safeddp
from safeddp.launcher.launcher import Launcher
from safeddp.patching import protections
from safeddp.session.platform import SharedGpu

_DESYNC = "a desync"
_PATIENCE = 45  # seconds, after which a job that has failed is not started again


def _error(found: list[Any], expected: list[Any], limit: float) -> str:
    """Judge the largest difference, relative to each tensor's size."""
    pairs = [
        (ours.detach().cpu().double(), right.detach().double()) for ours, right in zip(found, expected, strict=True)
    ]
    error = torch.stack([(ours - right).norm() / right.norm().clamp(min=1e-3) for ours, right in pairs]).max().item()
    return f"ok, error {error:.0e}" if error <= limit else f"FAILED, error {error:.1e} is over {limit:.0e}"


def _own(batch: Tensor, sizes: list[int]) -> Tensor:
    return batch.split(sizes)[dist.get_rank()]


def _batch_norm(dtype: torch.dtype, layout: torch.memory_format, limit: float, folder: Path) -> str:
    from monai.data import MetaTensor

    alone, device = nn.Sequential(nn.BatchNorm3d(24), nn.ELU(inplace=True)), safeddp.context().device
    for parameter in alone.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    model, found, expected = safeddp.prepare(copy.deepcopy(alone)), list[Any](), list[Any]()
    for sizes in [1, 4], [0, 3], [3, 0]:
        batch, weights = (3 * torch.randn(2, sum(sizes), 24, 8, 9, 10) + 1).to(dtype)
        whole = batch.double().requires_grad_()
        own = _own(batch, sizes).to(device).contiguous(memory_format=layout).requires_grad_()
        with torch.autocast(device.type, torch.float16, enabled=dtype is torch.float16):
            output = model(MetaTensor(own))
        (
            2 * output * _own(weights, sizes).to(device).contiguous(memory_format=layout)
        ).sum().backward()  # DDP averages over the two ranks
        ((right := alone.double()(whole)) * weights).sum().backward()
        found += [output, own.grad / 2]  # type: ignore[operator]
        expected += [_own(right, sizes), _own(whole.grad, sizes)]
    for each, values in (model, found), (alone, expected):
        values += [*(parameter.grad for parameter in each.parameters()), *each.buffers()]
    return _error(found, expected, limit)


def _loader(folder: Path) -> str:
    from monai.data import MetaTensor

    cases, on_gpu = torch.randn(5, 1, 32, 32, 32), safeddp.context().device.type == "cuda"
    batches = safeddp.eval_loader(list(map(MetaTensor, cases)), batch_size=2, num_workers=1, pin_memory=on_gpu)
    return _error([safeddp.gather(torch.cat([each.as_tensor() for each in batches]))], [cases], 0)


class _Busy(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda:
            torch.cuda._sleep(20_000_000)  # so the next inputs are copied while this one is still to be read
        return input.double().mean()


@torch.no_grad()
def _copy_stream(folder: Path) -> str:
    model, on_gpu = safeddp.prepare(_Busy(1, 1)), safeddp.context().device.type == "cuda"
    reused = torch.empty(2**22, pin_memory=on_gpu)
    means = [model(reused.fill_(step) if step % 3 else torch.full([2**22], float(step))) for step in range(24)]
    return _error([torch.stack(means)], [torch.arange(24)], 0)


def _synced_losses(folder: Path) -> str:
    from monai.losses import DiceCELoss

    logits, labels = torch.randn(5, 3, 8, 8, dtype=torch.float64, requires_grad=True), torch.randint(3, (5, 1, 8, 8))
    dice = DiceCELoss(to_onehot_y=True, softmax=True, batch=True, weight=torch.tensor([0.1, 1, 3], dtype=torch.float64))
    device, found, expected = safeddp.context().device, [], []
    on_device = copy.deepcopy(dice).to(device)
    for loss in on_device, on_device.forward:  # by the ranks' sums, and on the gathered batch
        own = _own(logits.detach(), [1, 4]).to(device).requires_grad_()
        value, right = safeddp.sync_loss(loss)(own, _own(labels, [1, 4]).to(device)), dice(logits, labels)
        found += [value, torch.autograd.grad(value, own)[0] / 2]
        expected += [right, _own(torch.autograd.grad(right, logits)[0], [1, 4])]
    return _error(found, expected, 1e-6)


def _resume(folder: Path) -> str:
    device, cases = safeddp.context().device, torch.randn(24, 3, dtype=torch.float64)
    alone = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()).double()
    models = [safeddp.prepare(copy.deepcopy(alone)), safeddp.prepare(copy.deepcopy(alone)), alone]
    states: list[dict[str, Any]] = [
        {"model": each, "optimizer": torch.optim.AdamW(each.parameters())} for each in models
    ]
    first, second, whole = states

    def step(state: dict[str, Any], batch: Tensor) -> None:
        state["optimizer"].zero_grad()
        state["model"](batch).exp().mean().backward()
        state["optimizer"].step()

    for state in first, second:
        state["loader"] = safeddp.train_loader(cases, 3, shuffle=False)
    step(first, next(batches := iter(first["loader"])))
    step(first, next(batches))
    safeddp.save_checkpoint(folder / "last.pt", first, collective=True)
    draws = torch.rand(8, device=device)
    safeddp.load_checkpoint(folder / "last.pt", into=second)
    found = [torch.rand(8, device=device)]
    for batch in second["loader"]:
        step(second, batch)
    for batch in cases.chunk(4):
        step(whole, batch)
    return _error([*found, *models[1].state_dict().values()], [draws.cpu(), *alone.state_dict().values()], 1e-6)


def _desync(folder: Path) -> str:
    values = torch.ones(4, device=safeddp.context().device)
    dist.all_reduce(values) if dist.get_rank() else dist.broadcast(values, 0)
    values.sum().item()
    return "FAILED, it was not reported"


CHECKS: dict[str, Callable[[Path], str]] = {
    "batch norm in float32": partial(_batch_norm, torch.float32, torch.contiguous_format, 1e-4),
    "batch norm in float16": partial(_batch_norm, torch.float16, torch.contiguous_format, 5e-3),
    "batch norm, channels last": partial(_batch_norm, torch.float16, torch.channels_last_3d, 5e-3),
    "a loader's worker": _loader,
    "inputs copied under load": _copy_stream,
    "synced losses": _synced_losses,
    "a save and a resume": _resume,
    _DESYNC: _desync,
}


def _worker(local_rank: int, names: list[str], folder: Path) -> None:
    """The results go to a file, since a check may end the job."""
    devices = safeddp.gather([str(safeddp.context().device)])
    facts: dict[str, Any] = {"devices": " ".join(devices), "unavailable": protections.unavailable(), "checks": {}}
    for name in names:
        if local_rank == 0:
            (folder / "facts").write_text(json.dumps(facts))
        dist.barrier()
        torch.manual_seed(0)
        facts["checks"][name] = min(safeddp.gather([CHECKS[name](folder)]))  # a failure sorts first
    if local_rank == 0:
        (folder / "facts").write_text(json.dumps(facts))


def main(answer: str) -> None:
    began, backend = time.monotonic(), "nccl" if torch.cuda.device_count() else "gloo"
    found: dict[str, Any] = {"backend": backend}
    checks: dict[str, str] = {}
    if backend == "nccl":
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    while names := [name for name in CHECKS if name not in checks]:
        if time.monotonic() > began + _PATIENCE:
            checks.update(dict.fromkeys(names, "not run, for lack of time"))
            break
        with tempfile.TemporaryDirectory() as folder:
            failure, file = None, Path(folder, "facts")
            try:
                Launcher(SharedGpu()).launch(_worker, (names, Path(folder)), 2, {"backend": backend, "timeout": 20})
            except safeddp.SafeDDPError as error:
                if not file.exists():  # the ranks have not even started
                    raise
                failure = error
            found.update(json.loads(file.read_text()))
        checks.update(found.pop("checks"))
        if failure is not None:
            name, lines = (
                next((each for each in names if each not in checks), names[-1]),
                str(failure).strip().splitlines(),
            )
            is_expected = name == _DESYNC and "the ranks disagree" in lines[0]
            checks[name] = (
                "ok, reported" if is_expected else f"FAILED. {' '.join(dict.fromkeys([lines[0], lines[-1]]))}"
            )
    passed = all(each.startswith("ok") for each in checks.values())
    seconds = round(time.monotonic() - began, 1)
    Path(answer).write_text(json.dumps({"passed": passed, **found, "seconds": seconds, "checks": checks}))
