"""`save_checkpoint` and `load_checkpoint`."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from safeddp.checkpoint import pending, running_metrics, sharding, swinunetr
from safeddp.checkpoint.finite import keeping_finite
from safeddp.checkpoint.matching.selection import some_keys
from safeddp.checkpoint.reading import as_path, read
from safeddp.checkpoint.values import metadata_of, plain_state, storable
from safeddp.checkpoint.writing import write
from safeddp.distributed import collectives, ranks
from safeddp.errors import CheckpointError
from safeddp.model import progress
from safeddp.model.prepared import unwrap
from safeddp.utils.generators import global_state, set_global_state

T = TypeVar("T")
OWN_ENTRY = "__safeddp__"
FORMAT_VERSION = 1


def _own_entry() -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **({"trained": tuple(progress.total)} if any(progress.total) else {})}


def _own_gpu() -> torch.device | None:
    device = ranks.context().device
    return device if device.type == "cuda" else None


def save_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any], *, collective: bool = False) -> None:
    """Have rank 0 write `state` as one ordinary torch file, atomically. Other ranks return at once.

    Args:
        path: The file to write. Its folder is made if need be.
        state: Names, each with a value, an object that has `state_dict()`, or one of MONAI's running metrics.
        collective: Every rank must call. The file then also holds each rank's random state, and a failure raises on
            all of them. Sharded models and optimizers need this, as do running metrics, and are saved whole.

    Example:
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        safeddp.save_checkpoint("run/last.pt", state, collective=True)
    """
    file = as_path(path)
    collectives.refuse_within_a_case("save_checkpoint()", "would write only rank 0's cases", "Use torch.save.")
    if not isinstance(state, Mapping) or OWN_ENTRY in state:
        raise CheckpointError(
            f"state must map names other than {OWN_ENTRY!r} to values, as in {{'model': model, 'epoch': 3}}."
        )
    session = ranks.session()
    with session.saving(file, state, collective) if session else nullcontext():
        if collective:
            _save_collectively(file, state)
            return
        with pending.saving(file):
            if ranks.context().is_main:
                _write(file, storable({**state, OWN_ENTRY: _own_entry()}, "state", _gather_alone))


def _write(file: Path, content: object) -> None:
    with keeping_finite(file, content):
        write(file, content)


def _gather_alone(shard: Any, where: str) -> object:
    if sharding.is_consolidated(shard):
        return storable(shard.state_dict(), where, _gather_alone)
    if ranks.context().world_size > 1:
        raise CheckpointError(
            f"{where} is {sharding.describe(shard)}, of which rank 0 holds only a part. Call "
            "save_checkpoint(..., collective=True) on every rank, which saves the whole."
        )
    return storable(sharding.gather(shard), where, _gather_alone)


def _save_collectively(file: Path, state: Mapping[str, Any]) -> None:
    content: dict[Any, Any] = {}
    shards: dict[str, Any] = {}  # by their places in the state
    is_main = ranks.context().is_main

    def on_all(compute: Callable[[], T]) -> list[T]:
        return collectives.exchange(compute, "save_checkpoint()", CheckpointError)

    def convert(names: Iterable[Any]) -> list[Any]:
        """Put these entries into `content`, with their shards as they are. Return the names of those that have any."""
        sharded = []
        for name in names:
            known, key = len(shards), storable(name, "a key of state", _gather_alone)
            content[key] = storable(state[name], f"state[{name!r}]", lambda each, at: shards.setdefault(at, each))
            sharded += [key] * (len(shards) > known)
        return sharded

    def list_shards(names: list[Any]) -> dict[str, str]:
        if not is_main:  # whose other entries do not count, and may be anything
            convert([name for name in state if name in names])
        return {where: sharding.describe(shard) for where, shard in shards.items()}

    loaders = {name: each for name, each in state.items() if hasattr(type(each), "peeks_by_rank")}
    # The random state comes first, in case a state_dict() draws from it.
    found = on_all(
        lambda: (
            global_state(_own_gpu() if torch.cuda.is_initialized() else None),
            convert(state) if is_main else [],
            {name: each.peeks_by_rank() for name, each in loaders.items()},
        )
    )
    own = {**_own_entry(), "random": [each[0] for each in found]}
    for name, peeks in ((name, peeks) for each in found for name, peeks in each[2].items()):
        if peeks and name in content:
            content[name].setdefault("peeks", {}).update(peeks)
    wholes = {}
    if sharded := found[0][1]:
        _require_same_shards(on_all(lambda: list_shards(sharded)))
        own["sharded"] = sharded
        wholes = {id(shards[where]): sharding.gather(shards[where]) for where in sorted(shards)}

    def save() -> None:
        if is_main:
            whole = {**content, OWN_ENTRY: own}
            _write(file, storable(whole, "state", lambda shard, at: storable(wholes[id(shard)], at, _gather_alone)))

    on_all(save)


def _require_same_shards(shards: list[dict[str, str]]) -> None:
    remedy = (
        "Give every rank the same sharded objects. Where ranks hold different layers, as in a pipeline, use "
        "torch.distributed.checkpoint."
    )
    for where, kinds in sorted(collectives.by_name(shards, "absent or not sharded").items()):
        collectives.require_same(kinds, f"The ranks differ in {where}.", remedy, CheckpointError)


def load_checkpoint(
    path: str | os.PathLike[str], into: Mapping[str, Any] | None = None, *, collective: bool = True, trust: bool = False
) -> dict[str, Any]:
    """Collective. Return the file's content on the CPU, the same on every rank. Only rank 0 needs to see the file.

    Args:
        path: The file to read.
        into: Names in the file, each with the object to restore. If one is a `train_loader`, the random state is
            restored too.
        collective: False is for one rank alone. If it has called `save_checkpoint` for this file, it first waits for
            rank 0 to write it.
        trust: Let the file run code.

    Example:
        content = safeddp.load_checkpoint("run/last.pt", into={"model": model, "optimizer": optimizer})
        best_dice = content["best_dice"]
    """
    file = as_path(path)
    if not (collective and ranks.has_group()):  # a rank that has left its group reads for itself
        pending.wait_for_save(file)
        return _restore(file, read(file, trust=trust), into or {})

    def read_for_all() -> object:
        if ranks.world()[0] != 0:
            return None
        content = read(file, trust=trust)
        if ranks.world()[1] > 1:
            sharding.require_whole(content, str(file))
        return content

    content: Any = collectives.exchange(read_for_all, "load_checkpoint()", CheckpointError)[0]

    def restore() -> None:
        _restore(file, content, into or {})

    collectives.exchange(restore, "load_checkpoint()", CheckpointError)
    return content


def _restore_model(model: nn.Module, saved: Any, ours: bool) -> None:
    current, names = plain_state(model)
    for key, value in current.items():
        sharding.require_supported(value, f"The model's {key}")
    fitted = sharding.shard_like(saved, current) if sharding.holds_dtensors(current) else saved
    state: Any = OrderedDict((names.get(key, key), value) for key, value in fitted.items())
    state._metadata = {names.get(key, key): value for key, value in metadata_of(saved).items()}
    unwrap(model).load_state_dict(state)
    for path, layer in swinunetr.changed_layers(unwrap(model)).items():
        swinunetr.follow_record(layer, state, path, ours)


def _restore(file: Path, content: object, into: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} holds a {type(content).__name__}, not a dict of named entries.")
    own = content.pop(OWN_ENTRY, {})
    if not isinstance(own, dict) or not isinstance(own.get("version", 1), int):
        raise CheckpointError(f"{file} is damaged: its entry {OWN_ENTRY!r} is not as save_checkpoint writes it.")
    if own.get("version", 1) > FORMAT_VERSION:
        raise CheckpointError(f"{file} has format {own['version']}, which needs a newer safeddp. Upgrade it.")
    if own:  # safeddp 0.1.0 saved rank 0's shards
        sharding.require_whole(content, str(file))
    into = {name: target for name, target in into.items() if target is not None}  # such as a scaler that is not used
    for name, target in into.items():
        if name not in content:
            raise CheckpointError(f"{file} has no entry {name!r}. It has: {some_keys(content)}.")
        if not hasattr(target, "load_state_dict") and not running_metrics.is_metric(target):
            raise CheckpointError(f"into[{name!r}] has no load_state_dict(). Take that value from the returned dict.")
        sharding.require_supported(target, f"into[{name!r}]")
    for name, target in into.items():
        try:
            if isinstance(target, nn.Module):
                _restore_model(target, content[name], ours=bool(own))
            elif isinstance(target, torch.optim.Optimizer):
                target.load_state_dict(sharding.optimizer_state(content[name], target))
            elif running_metrics.is_metric(target):
                running_metrics.restore(target, content[name])
            elif name in own.get("sharded", ()) and hasattr(target, "state_dict"):
                target.load_state_dict(sharding.shard_like(content[name], target.state_dict()))
            else:
                target.load_state_dict(content[name])
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{name!r} in {file} does not fit this {type(target).__name__}: {error}") from error
    if "trained" in own and any(isinstance(target, torch.optim.Optimizer) for target in into.values()):
        progress.total = progress.Count(*own["trained"])  # for the seed of a train_loader that is made later
    states, rank = own.get("random", ()), ranks.world()[0]
    if rank < len(states) and any(isinstance(target, torch.utils.data.DataLoader) for target in into.values()):
        set_global_state(states[rank], _own_gpu())
    return content
