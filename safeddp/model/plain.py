"""Keeping MetaTensors out of a network, and giving its predictions their geometry back.

Each operation on a MetaTensor copies its metadata, which is slow: https://github.com/Project-MONAI/MONAI/issues/4462
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from safeddp.errors import SafeDDPError
from safeddp.model.mixins import Mixin, mix_into
from safeddp.patching.dynamo import graph_break, runs_eagerly
from safeddp.utils.meta_tensors import as_plain, is_meta_tensor
from safeddp.utils.tree import children, map_tensors, write_back

M = TypeVar("M", bound=nn.Module)


@runs_eagerly(callees_too=True)
def strip(data: object) -> tuple[Any, list[Any]]:
    """Return `to_tensor(data)` and the MetaTensors that were in it."""
    found = []

    def visit(value: object) -> Any:
        if is_meta_tensor(value):
            found.append(value)
        return as_plain(value)

    return map_tensors(visit, data), found


@runs_eagerly(callees_too=True)
def with_metadata(output: object, sources: Sequence[Any]) -> Any:
    """Give each tensor in `output` the metadata that MONAI would have passed on to it from the inputs."""
    from monai.data.meta_obj import get_track_meta

    def attach(value: object) -> Any:
        if type(value) is not torch.Tensor:
            return value
        # Of several inputs, the one on the same grid is the image; the others are labels or conditions.
        source = next((each for each in sources if each.shape[2:] == value.shape[2:]), sources[0])
        result: Any = value.as_subclass(type(source))
        return result.copy_meta_from(source, copy_attr=not source.is_batch)

    return map_tensors(attach, output) if get_track_meta() else output


@runs_eagerly(callees_too=True)
def follow_writes(given: Any, passed: Any) -> Callable[..., None] | None:
    """Both are `(args, kwargs)`. A network may write into its batch, of which it has got a copy."""
    if not any(children(each) for each in (*given[0], *given[1].values())):
        return None
    return graph_break(write_back)(given, passed)


@runs_eagerly(callees_too=True)
def finish_writes(write: Callable[..., None] | None, sources: Sequence[Any] = ()) -> None:
    if write is not None:
        graph_break(write)(*[partial(with_metadata, sources=sources)] * bool(sources))


@runs_eagerly(callees_too=False)
def call_plainly(call: Callable[[Any, Any], Any], args: Any, kwargs: Any, is_training: bool) -> Any:
    """Return `call(args, kwargs)` on plain tensors. Outside training, what it gives gets the metadata back."""
    passed, sources = strip((args, kwargs))
    if not sources:
        return call(args, kwargs)
    write = follow_writes((args, kwargs), passed)
    output = call(*passed)
    finish_writes(write, () if is_training else sources)
    for ours, theirs in zip((*passed[0], *passed[1].values()), (*args, *kwargs.values()), strict=True):
        if output is ours and isinstance(output, (dict, list)):  # it has returned its batch
            return theirs
    return output if is_training else with_metadata(output, sources)


class PlainInputs(Mixin):
    """Strips in `__call__`, which leaves `forward` as it was for TorchScript and for signature checks."""

    @runs_eagerly(callees_too=False)
    def __call__(self: Any, /, *args: object, **kwargs: object) -> Any:
        return call_plainly(self._call_plainly, args, kwargs, self.training and torch.is_grad_enabled())

    def _call_plainly(self, args: object, kwargs: dict[str, object]) -> Any:
        # Compilation starts here. It would not start inside torch's own modules, such as Sequential.
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        kind = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise SafeDDPError(f"{caller}() takes an instance of torch.nn.Module, but got {kind}.")


def with_plain_inputs(model: M) -> M:
    """Make `model` see only plain tensors, in place, and return it.

    With grad off or in eval mode, its outputs are MetaTensors with the input's geometry, as they are without safeddp.
    In training they are plain tensors. `prepare` calls it for you.

    Args:
        model: Any module.

    Example:
        model = safeddp.with_plain_inputs(UNet(3, 1, 2, (16, 32), (2,)))
        logits = model(batch["image"])
    """
    require_module(model, "with_plain_inputs")
    mix_into(model, PlainInputs)
    return model
