"""Extending torch's `weights_only` unpickler with `safe_globals`.

torch has no hook for checking a call or a state. So the opcodes that name, call and fill our classes are carried out
here as torch reads them, and never reach it. torch carries out all others, by its own list and the user's.
That list lacks even numpy's scalars: https://github.com/pytorch/pytorch/issues/138985
"""

import argparse
import pickle
import pickletools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

from safeddp.checkpoint.numpy_values import NumpyBuilder
from safeddp.checkpoint.safe_globals import safe_globals
from safeddp.patching.patcher import Function, Patcher

REFUSAL = "safeddp does not load "  # torch.load keeps only an error's text
# With these as attributes, numpy or torch would take an object's word for an address, or run what the file chose.
_PROTOCOLS = {"__array__", "__array_interface__", "__array_struct__", "__cuda_array_interface__", "__dlpack__"}
_PROTOCOLS |= {"__class__", "__dict__", "__setstate__", "as_subclass"}
# How many times torch calls read() for an opcode's argument: for a fixed size once, for a length and then data twice.
_ARGUMENT_READS = {
    opcode.code.encode("latin1"): 1 if opcode.arg.n > 0 else 2
    for opcode in pickletools.opcodes
    if opcode.arg is not None and opcode.arg.n != pickletools.UP_TO_NEWLINE
}


class _CheckedLoad:
    """One run of torch's unpickler. Each opcode's method says whether it has carried the opcode out."""

    def __init__(self, unpickler: Any) -> None:
        self._unpickler, self._read, self._readline = unpickler, unpickler.read, unpickler.readline
        self._numpy = NumpyBuilder()
        self._ours = safe_globals(self._numpy)
        self._users = torch._weights_only_unpickler._get_user_allowed_globals()
        self._users_ids = {id(each) for each in self._users.values()}
        self._makers = {id(each.value): each.make for each in self._ours.values()}
        self._opcodes = {
            pickle.GLOBAL: self._name,
            pickle.REDUCE: self._call,
            pickle.NEWOBJ: self._call,
            pickle.BUILD: self._build,
        }
        self._argument_reads = 0
        self._lines: list[bytes] = []  # read here, and handed on to torch
        self._postponed: list[tuple[argparse.Namespace, str, object]] = []

    def run(self, load: Callable[[], object]) -> object:
        self._unpickler.read, self._unpickler.readline = self._next, lambda: self._lines.pop(0)
        try:
            content = load()
        finally:  # or a reference cycle would keep the file's tensors in memory
            self._unpickler.read, self._unpickler.readline = self._read, self._readline
            self._opcodes.clear()
        for namespace, name, value in self._postponed:
            vars(namespace)[name] = value
        return content

    def _next(self, size: int) -> bytes:
        if self._argument_reads:
            self._argument_reads -= 1
            return self._read(size)
        try:
            while (opcode := self._read(size)) in self._opcodes and self._opcodes[opcode]():
                pass
        except UnpicklingError as error:
            raise UnpicklingError(f"{REFUSAL}{error}.") from error
        self._argument_reads = _ARGUMENT_READS.get(opcode, 0)
        return opcode

    def _name(self) -> bool:
        self._lines = [self._readline(), self._readline()]
        name = ".".join(torch._weights_only_unpickler._read_global_instruction(iter(self._lines).__next__))
        if name in self._users or name not in self._ours:
            return False
        self._unpickler.stack.append(self._ours[name].value)
        return True

    def _call(self) -> bool:
        stack = self._unpickler.stack
        function, args = stack[-2:]
        make = self._makers.get(id(function))
        if make and self._attempt(function, lambda: stack.append(make(*args))):
            del stack[-3:-1]
            return True
        self._check_call(function, args)
        return False

    def _build(self) -> bool:
        stack = self._unpickler.stack
        target, state = stack[-2:]
        if isinstance(target, (np.dtype, np.ndarray)):
            done = self._attempt(type(target), lambda: self._numpy.fill(target, state))
        elif done := type(target) is argparse.Namespace and type(state) is dict:
            self._postponed += [(target, name, value) for name, value in state.items() if self._is_only_ours(value)]
            state = {name: None if self._is_only_ours(value) else value for name, value in state.items()}
            self._check_attributes(state)
            vars(target).update(state)
        elif not hasattr(type(target), "__setstate__"):
            self._check_attributes(state)
        if done:
            stack.pop()
        return done

    def _attempt(self, needed: object, step: Callable[[], None]) -> bool:
        """Take a checked step. One that is refused is left to torch, if the user has allowed what it `needed`."""
        try:
            step()
        except Exception as error:
            if id(needed) in self._users_ids:
                return False
            if isinstance(error, UnpicklingError):
                raise
            raise UnpicklingError(f"a malformed value ({type(error).__name__}: {error})") from error
        return True

    def _is_only_ours(self, value: object) -> bool:
        """Tell whether this may be called only through its checks. torch could call an argument or attribute."""
        is_tensor_class = isinstance(value, type) and issubclass(value, torch.Tensor)
        return id(value) in self._makers and id(value) not in self._users_ids and not is_tensor_class

    def _check_call(self, function: object, args: object) -> None:
        """Check a call that torch is about to make, and the calls which that makes in turn."""
        while True:
            if type(args) is not tuple or self._is_only_ours(function) or any(map(self._is_only_ours, args)):
                raise UnpicklingError("a call whose arguments no saved value needs")
            if function is torch._utils._rebuild_parameter_with_state:
                self._check_attributes(args[-1])
            if function is not torch._tensor._rebuild_from_type_v2:
                return
            function, kind, args, state = args
            is_subclass = isinstance(kind, type) and issubclass(kind, torch.Tensor)
            if not is_subclass or kind.__setstate__ is torch.Tensor.__setstate__:  # else the class reads its own state
                self._check_attributes(state)

    def _check_attributes(self, state: object) -> None:
        for part in state if type(state) is tuple else [state]:  # a tuple holds __dict__ and __slots__
            if part is not None and not isinstance(part, dict):
                raise UnpicklingError("an object whose attributes are not in a dict")
            if {"keys", "items"} & getattr(part, "__dict__", {}).keys():  # torch would see other items than we do
                raise UnpicklingError("a dict whose methods are replaced")
            for name, value in (part or {}).items():
                if name in _PROTOCOLS or self._is_only_ours(value):
                    raise UnpicklingError(f"an object with the attribute {name!r:.100}, which is not plain data")


def _load(original: Function, unpickler: Any, /) -> object:
    return _CheckedLoad(unpickler).run(partial(original, unpickler))


_lock, _patch, _uses = threading.Lock(), Patcher(), 0


@contextmanager
def plain_data_allowed() -> Iterator[None]:
    """Let `torch.load(weights_only=True)` read `safe_globals`. Threads may enter and leave in any order."""
    global _uses
    with _lock:
        if not _uses:
            _patch.wrap(torch._weights_only_unpickler.Unpickler, "load", _load)
        _uses += 1
    try:
        yield
    finally:
        with _lock:
            _uses -= 1
            if not _uses:
                _patch.close()


def allow_plain_data(patch: Patcher) -> None:
    patch.enter_context(plain_data_allowed())
