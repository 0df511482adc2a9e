"""Converting batch-norm layers so that they use the statistics of all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.model.mixins import Mixin, mix_into
from safeddp.model.plain import require_module, strip, with_metadata
from safeddp.model.statistics import synced_batch_norm
from safeddp.patching.dynamo import graph_break
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import name_ranks, some, warn

M = TypeVar("M", bound=nn.Module)
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


class GroupHandle:
    """Holds a process group, which can be neither copied nor pickled, in a layer that can be both."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.members = dist.get_process_group_ranks(group)

    def __deepcopy__(self, memo: object) -> "GroupHandle":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"group": None, "members": self.members}

    def get(self) -> dist.ProcessGroup | None:
        if self.group is None and len(self.members) != ranks.world()[1]:
            raise SafeDDPError(
                f"This batch-norm layer was synchronized over {name_ranks(self.members)} and then pickled, which "
                "loses the group. Call convert_sync_batchnorm(model, process_group) again."
            )
        return self.group


class Synced(Mixin):
    """What all converted layers have."""

    @staticmethod
    def name_for(base: type) -> str:
        return base.__name__ if base.__name__.startswith("Sync") else f"Sync{base.__name__}"

    @staticmethod
    def module_for(base: type) -> str:
        return nn.SyncBatchNorm.__module__ if base is BatchNorm else base.__module__

    def has_own_group(self) -> bool:
        return bool(getattr(self, "_sync_group", None) or getattr(self, "process_group", None))

    def _peers(self: Any) -> dist.ProcessGroup | None:
        """Return the group to synchronize with, or None where the layer acts as plain batch norm."""
        if not self.training or not ranks.has_group():
            return None
        # An exported model runs in one process. In torch 2.8, is_exporting() is true under torch.compile too.
        if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
            return None
        group: Any = (self._sync_group and self._sync_group.get()) or dist.group.WORLD
        return group if group.size() > 1 else None


def _renamed(function: Function, name: str) -> Any:
    """Copy a function under another name, by which TorchScript tells methods apart."""
    result = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    result.__annotations__ = function.__annotations__
    return result


class SyncedStock(Synced):
    """For a layer whose `forward` is torch's."""

    _unsynced_forward = _renamed(_BatchNorm.forward, "_unsynced_forward")

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # an exported model runs in one process
            return self._unsynced_forward(input)
        else:
            return self._eager_forward(input)

    @torch.jit.unused
    def _eager_forward(self, input: Tensor) -> Tensor:
        layer: Any = self
        group = self._peers()
        if group is None:
            return layer._unsynced_forward(input)
        return graph_break(_run_synced)(layer, _is_compiled(), _synced_forward, input, group)


def _is_compiled() -> bool:
    # Older torch gives up on this layer's frames, and runs them uncompiled inside the compiled call.
    return torch.compiler.is_compiling() or bool(_frame_callback())


@cache
def _warn_of_graph_breaks() -> None:
    warn(
        "torch.compile cannot trace synchronized batch norm, and a break at each such layer leaves most of this "
        "network uncompiled. The results are right. To compile all of it, use instance or group norm, or pass "
        "sync_batchnorm=False."
    )


def _run_synced(layer: Any, is_compiled: bool, forward: Function, *args: object) -> Any:
    if is_compiled:
        _warn_of_graph_breaks()
    name, mode = vars(layer).get("_sync_name", ""), "" if torch.is_grad_enabled() else ", under no_grad"
    collectives.purpose = f"{collectives.IN_BATCH_NORM} {name}".rstrip() + mode
    try:
        return forward(layer, *args)
    finally:
        collectives.purpose = ""


def _synced_forward(layer: Any, input: Tensor, group: dist.ProcessGroup) -> Tensor:
    layer._check_input_dim(input)
    momentum: float | Tensor = layer.momentum or 0.0
    mean, var, tracked = None, None, None
    if layer.track_running_stats:
        mean, var, tracked = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if tracked is not None and layer.momentum is None:
        momentum = (tracked + 1).double().reciprocal()  # float() would wait for the GPU
    return synced_batch_norm(group, input, mean, var, layer.weight, layer.bias, True, momentum, layer.eps, tracked)[0]


class SyncedCustom(Synced):
    """For a subclass with a `forward` of its own, which may call `super().forward` or `F.batch_norm`."""

    def forward(self, *args: object, **kwargs: object) -> Any:
        own_forward = super().forward  # type: ignore[misc]
        group = self._peers()
        if group is not None and any(isinstance(each, torch.fx.Proxy) for each in (*args, *kwargs.values())):
            warn(f"torch.fx traces into {own_forward.__qualname__}, so the traced model's layer is not synchronized.")
            group = None
        if group is None:
            return own_forward(*args, **kwargs)
        return graph_break(_run_synced)(self, _is_compiled(), _redirected, group, own_forward, args, kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.used = group, False
        self.is_counted: Tensor | None = None

    def __torch_function__(self, func: Function, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.used = True
            output, self.is_counted = synced_batch_norm(self.group, *args, **kwargs or {})
            return output
        return func(*args, **kwargs or {})


def _redirected(
    layer: Any, group: dist.ProcessGroup, forward: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    tracked = layer.num_batches_tracked
    before = None if tracked is None else tracked.clone()
    with _Redirect(group) as redirect:
        output = forward(*args, **kwargs)
    if before is not None and redirect.is_counted is not None:
        torch.where(redirect.is_counted, tracked, before, out=tracked)
    if not redirect.used:
        warn(
            f"{forward.__qualname__} calls neither super().forward nor F.batch_norm, so safeddp cannot "
            "synchronize its statistics. Make it call one of them."
        )
    return output


class BatchNorm(_BatchNorm):
    """Stands in for torch's SyncBatchNorm, since DDP refuses that class and its subclasses on CPU.

    https://github.com/pytorch/pytorch/pull/78081
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


@contextmanager
def _overflow_undone(layer: Any) -> Iterator[None]:
    """Running statistics that turn NaN or infinite would stay so for good."""
    buffers = [
        each.data for each in (layer.running_mean, layer.running_var, layer.num_batches_tracked) if each is not None
    ]
    before = [each.clone() for each in buffers]
    yield
    if len(buffers) > 1:
        is_finite = buffers[1].abs().max() < torch.inf
        for buffer, old in zip(buffers, before, strict=True):
            torch.where(is_finite, buffer, old, out=buffer)


class SyncedByTorch(Synced):
    """For a subclass of torch's SyncBatchNorm, which synchronizes by itself on a GPU."""

    def forward(self: Any, *args: object, **kwargs: object) -> Any:
        (args, kwargs), sources = strip((args, kwargs))
        with _overflow_undone(self) if self.training and ranks.world()[1] > 1 else nullcontext():
            output = super().forward(*args, **kwargs)  # type: ignore[misc]
        training = self.training and torch.is_grad_enabled()
        return with_metadata(output, sources) if sources and not training else output


def _convert(layer: Any, group: dist.ProcessGroup | None) -> None:
    cls: Any = parametrize.type_before_parametrizations(layer)
    if cls is nn.SyncBatchNorm:
        own_group = vars(layer).pop("process_group")
        group, cls = group or own_group, BatchNorm
    if issubclass(cls, nn.SyncBatchNorm):
        layer.process_group = group or layer.process_group
        mix_into(layer, SyncedByTorch)
    elif not isinstance(layer, Synced):
        layer._sync_group = None
        mix_into(layer, SyncedStock if cls.forward is _BatchNorm.forward else SyncedCustom, cls)
    if group is not None:
        layer._sync_group = GroupHandle(group)


def convert_sync_batchnorm(model: M, process_group: dist.ProcessGroup | None = None) -> M:
    """Synchronize every batch-norm layer of `model` across ranks, in place, and return it.

    A drop-in for `torch.nn.SyncBatchNorm.convert_sync_batchnorm` that takes MetaTensors, runs on CPU and CUDA, and
    keeps each layer's class, hooks, buffers and parameters. `prepare` calls it for you.

    Args:
        model: Any module, or a batch-norm layer itself.
        process_group: The ranks whose batches count together. By default all.

    Example:
        model = safeddp.convert_sync_batchnorm(model)
        model = DistributedDataParallel(model, device_ids=[local_rank])
    """
    require_module(model, "convert_sync_batchnorm")
    scripted = []
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm):
            _convert(layer, process_group)
            vars(layer)["_sync_name"] = name
        elif isinstance(layer, torch.jit.ScriptModule) and "BatchNorm" in layer.original_name:
            scripted.append(name)
    if scripted and ranks.world()[1] > 1:
        warn(f"TorchScript layers cannot be synchronized: {some(scripted)}. Train the model before it is scripted.")
    return model


def replace_torchs_layers(patch: Patcher) -> None:
    """Give a script's own converter call, and layers that it built as SyncBatchNorm, the safe behaviour."""

    def converter(cls: type, module: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
        return convert_sync_batchnorm(module, process_group)

    def ddp_init(original: Function, self: Any, /, module: nn.Module, *args: object, **kwargs: object) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                _convert(layer, None)
        original(self, module, *args, **kwargs)

    patch.replace(nn.SyncBatchNorm, "convert_sync_batchnorm", classmethod(converter))
    patch.wrap(DistributedDataParallel, "__init__", ddp_init)
