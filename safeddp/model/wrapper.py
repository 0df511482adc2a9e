"""What a prepared model does at every world size: it stands in for the model's attributes and methods."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.model import steps
from safeddp.model.inputs import start_moving
from safeddp.model.plain import finish_writes, follow_writes, strip
from safeddp.patching.dynamo import graph_break, runs_eagerly

_OF_EVERY_MODULE = {*vars(nn.Module()), *dir(nn.Module), "module"}
_NOT_PICKLED = ("_is_built", "_gradients", "_changes", "_shared_buffers", "_went_around")
method_handlers: list[Callable[..., Any]] = []  # of a DDP's methods; each is called as `Patcher.wrap` calls a handler


class Wrapper(nn.Module):
    module: nn.Module

    def _finish_building(self) -> None:
        """From here on, attributes are set on the model."""
        vars(self)["_is_built"] = True
        steps.models.add(self)

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Let DDP set its own attributes again, such as `logger`, which a LightningModule has too."""
        del vars(self)["_is_built"]
        try:
            yield
        finally:
            vars(self)["_is_built"] = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in super().__getstate__().items() if name not in _NOT_PICKLED}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if module is None or name.startswith("__"):  # the model's __deepcopy__ would drop the wrapper
                raise
        value = getattr(module, name)
        if inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
            return MethodType(_through_wrapper(name, value.__func__), self)
        return MethodType(_through_wrapper(name, None), self) if isinstance(value, torch.ScriptMethod) else value

    def _has_own(self, name: str) -> bool:
        if name in vars(self) or hasattr(type(self), name):
            return True
        try:
            super().__getattr__(name)  # a submodule, parameter or buffer
        except AttributeError:
            return False
        return True

    def _is_the_models(self, name: str) -> bool:
        if "_is_built" not in vars(self) or name in _OF_EVERY_MODULE:
            return False
        in_model = hasattr(self.module, name)
        if not self._has_own(name):
            return in_model or not (name.startswith("_") or name == "buffer_hook")  # DDP adds such names later
        if in_model and not name.startswith(("_", "require_")):
            raise SafeDDPError(
                f"Both DistributedDataParallel and the model have an attribute {name!r}. For the model's, write "
                f"model.module.{name}."
            )
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_models(name):
            setattr(self.module, name, value)
            found = value.parameters() if isinstance(value, nn.Module) else [value]
            self._note_new(name, [each for each in found if isinstance(each, nn.Parameter) and each.requires_grad])
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_models(name):
            delattr(self.module, name)
        else:
            super().__delattr__(name)

    @runs_eagerly(callees_too=True)
    def _start_moving(self, args: object, kwargs: dict[str, object]) -> tuple[Any, Callable[[], None]]:
        # The model's device now, so that a later model.cpu() or .to() is followed.
        anchor = next(self.parameters(), None)
        return start_moving((args, kwargs), ranks.context().device if anchor is None else anchor.device)

    def _note_new(self, name: str, parameters: list[nn.Parameter]) -> None:
        """Hear of the trainable parameters that an assignment has given the model."""

    def _run_with_grad(self, call: Callable[[], Any]) -> Any:
        """Run one of the model's methods."""
        raise NotImplementedError

    def _check_step(self, stepped: Callable[[], set[int]]) -> None:
        raise NotImplementedError


@runs_eagerly(callees_too=False)
def _run(wrapper: Wrapper, call: Callable[[], Any]) -> Any:
    run: Callable[..., Any] = type(wrapper)._run_with_grad
    for handler in method_handlers if isinstance(wrapper, nn.parallel.DistributedDataParallel) else ():
        run = functools.partial(handler, run)
    return run(wrapper, call)


@runs_eagerly(callees_too=False)
def _call_method(
    wrapper: Wrapper, name: str, function: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    method = getattr(wrapper.module, name)
    if function is not None and getattr(method, "__func__", None) is not function:
        # The script has replaced the method, and its replacement is now calling the old one.
        method = MethodType(function, wrapper.module._modules.get("_orig_mod", wrapper.module))
    if not torch.is_grad_enabled():
        return method(*args, **kwargs)
    if not wrapper.module.training:  # for inference a method may need the metadata, to resample or to save
        return _run(wrapper, functools.partial(method, *args, **kwargs))
    passed, sources = strip((args, kwargs))
    write = follow_writes((args, kwargs), passed) if sources else None
    output = _run(wrapper, functools.partial(method, *passed[0], **passed[1]))
    finish_writes(write)
    return output


@functools.cache
def _through_wrapper(name: str, function: Callable[..., Any] | None) -> Callable[..., Any]:
    @runs_eagerly(callees_too=False)
    def call_method(wrapper: Wrapper, /, *args: object, **kwargs: object) -> Any:
        return graph_break(_call_method)(wrapper, name, function, args, kwargs)

    if function is not None:
        functools.update_wrapper(call_method, function)
    call_method.__name__ = name  # by which a bound method is pickled
    return call_method
