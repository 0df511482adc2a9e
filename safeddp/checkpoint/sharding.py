"""State that the ranks hold in parts: DTensors, as in FSDP2 and tensor parallelism, ZeRO, and running metrics."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safeddp.checkpoint import running_metrics
from safeddp.distributed import ranks
from safeddp.errors import CheckpointError
from safeddp.utils.tree import children


def _is_a(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, with no import: these modules are slow to load, and there is no instance without them."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_a(value, "tensor", "DTensor")


def _is_zero(value: object) -> bool:
    return _is_a(value, "optim", "ZeroRedundancyOptimizer")


def is_shard(value: object) -> bool:
    return is_dtensor(value) or _is_zero(value) or running_metrics.is_metric(value)


def is_consolidated(shard: object) -> bool:
    """Tell whether the script has itself gathered a ZeroRedundancyOptimizer's state on this rank."""
    return _is_zero(shard) and bool(shard._all_state_dicts)  # type: ignore[attr-defined]


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _has_flattened(parameters: list[Tensor]) -> bool:
    markers = "_is_flat_param", "_fsdp_flattened"
    return any(hasattr(each, marker) for each in parameters for marker in markers)


def are_sharded(parameters: list[Tensor]) -> bool:
    return any(map(is_dtensor, parameters)) or _has_flattened(parameters)


def require_supported(value: object, where: str) -> None:
    """Refuse the older kinds of sharding, whose `state_dict` communicates or silently gives one rank's part."""
    if isinstance(value, Tensor) and any(each.__name__ == "ShardedTensor" for each in type(value).__mro__):
        raise CheckpointError(f"{where} is a ShardedTensor, which is not supported. Use torch.distributed.checkpoint.")
    if isinstance(value, nn.Module):
        is_fsdp1 = any(_is_a(layer, "fsdp", "FullyShardedDataParallel") for layer in value.modules())
    elif isinstance(value, torch.optim.Optimizer):
        is_fsdp1 = _has_flattened(_parameters(value))
    else:
        return
    if is_fsdp1 and ranks.world()[1] > 1:
        raise CheckpointError(
            f"{where} is sharded by FullyShardedDataParallel (FSDP1), which is not supported. Shard the model with "
            "fully_shard instead, or use torch.distributed.checkpoint. Load pretrained weights before wrapping."
        )


def holds_dtensors(content: object) -> bool:
    seen, waiting = set(), [content] if "torch.distributed.tensor" in sys.modules else []
    for value in waiting:
        if id(value) not in seen:  # a file's container may contain itself
            seen.add(id(value))
            waiting += [each for _, each in children(value)]
    return any(map(is_dtensor, waiting))


def require_whole(content: object, origin: str) -> None:
    if holds_dtensors(content):
        raise CheckpointError(
            f"{origin} holds DTensors, which are only one rank's part of each tensor. Save the sharded model with "
            "save_checkpoint(..., collective=True), which writes whole tensors."
        )


def describe(shard: Any) -> str:
    return f"a DTensor of shape {list(shard.shape)}" if is_dtensor(shard) else f"a {type(shard).__name__}"


def gather(shard: Any) -> Tensor | dict[str, Any] | None:
    """Collective. Return, on rank 0, the whole tensor, or the whole state of the optimizer or metric."""
    if running_metrics.is_metric(shard):
        return running_metrics.gather(shard)
    is_main = ranks.world()[0] == 0
    if is_dtensor(shard):
        whole = shard.detach().to(shard.device_mesh.device_type).full_tensor()  # FSDP2 may have offloaded it
        # The copy drops the padding of uneven shards, which would be saved with a view.
        return whole.to("cpu", copy=True) if is_main else None
    before = shard._all_state_dicts
    try:
        shard.consolidate_state_dict(to=0)
        return shard.state_dict() if is_main else None
    finally:  # or the script's own later state_dict() would return this step's, where torch raises
        shard._all_state_dicts = before


def shard_like(saved: Any, current: Any) -> Any:
    """Return `saved` with this rank's part of each tensor that is a DTensor in `current`. Never communicates."""
    if is_dtensor(current) and isinstance(saved, Tensor) and not is_dtensor(saved) and saved.shape == current.shape:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(saved.detach(), current.device_mesh, current.placements, src_data_rank=None)
    if isinstance(saved, dict) and isinstance(current, Mapping):
        result = copy.copy(saved)  # with its type, and a state dict's _metadata
        for key, each in saved.items():
            result[key] = shard_like(each, current.get(key))
        return result
    if type(saved) in (list, tuple) and isinstance(current, (list, tuple)) and len(saved) == len(current):
        return type(saved)(map(shard_like, saved, current))
    return saved


def optimizer_state(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return a whole state dict in the form that `optimizer.load_state_dict` needs on this rank."""
    if _is_zero(optimizer):  # which erases the other ranks' entries from the dict that it is given
        return {**saved, "state": dict(saved["state"])}
    parameters = _parameters(optimizer)
    if not any(map(is_dtensor, parameters)):
        return saved
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    by_index = dict(zip(indices, parameters, strict=False))  # torch names a difference in length

    def shard(value: Any, name: str, parameter: Tensor) -> Any:
        if type(value) in (list, tuple):
            return type(value)(shard(each, name, parameter) for each in value)
        if not isinstance(value, Tensor) or name == "step" or (value.dim() == 0 and parameter.dim() > 0):
            return value
        if value.shape != parameter.shape:
            raise ValueError(
                f"its {name!r} has the shape {list(value.shape)} and the parameter {list(parameter.shape)}, so how to "
                "shard it is unknown. If the model is the saved one, this needs torch.distributed.checkpoint."
            )
        return shard_like(value, parameter)

    state = dict(saved["state"])
    for index in state.keys() & by_index.keys():
        if is_dtensor(by_index[index]):
            state[index] = {name: shard(value, name, by_index[index]) for name, value in state[index].items()}
    return {**saved, "state": state}
