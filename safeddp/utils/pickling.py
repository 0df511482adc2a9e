"""Turning objects into bytes for another process of the same job.

torch's own format is used because it keeps aliased tensors aliased, and lets the receiver choose the device: a plainly
pickled CUDA tensor comes back on the sender's GPU.
"""

import io
import marshal
import os
import sys
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from safeddp.utils.logging import log


def main_origin() -> dict[str, str]:
    """Say how another process imports this one's `__main__`, in multiprocessing's terms. Empty in a notebook."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    if name is not None:
        # A package's __main__.py has no guard by custom, so multiprocessing never imports it again.
        return {} if name.rpartition(".")[2] == "__main__" else {"init_main_from_name": name}
    path = getattr(main, "__file__", None)
    if path and os.path.isfile(path) and not hasattr(main, "get_ipython"):
        return {"init_main_from_path": os.path.abspath(path)}
    return {}


def is_from_cell(obj: object) -> bool:
    """Tell whether this is a class or function of a `__main__` that no other process can import, as a notebook's."""
    return isinstance(obj, (type, FunctionType)) and obj.__module__ == "__main__" and not main_origin()


class Pickler(cloudpickle.Pickler):
    """Pickles by name what the receiver can import, a script's own definitions too, and the rest by value."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            # Tracebacks need the file name, which is dropped: https://github.com/cloudpipe/cloudpickle/pull/560
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, (type, FunctionType)) and obj.__module__ == "__main__" and main_origin():
            found: Any = sys.modules["__main__"]
            for part in obj.__qualname__.split("."):
                found = getattr(found, part, None)
            if found is obj:
                return NotImplemented
        return super().reducer_override(obj)


def dumps(obj: object, pickler: type[Pickler] = Pickler) -> bytes:
    buffer = io.BytesIO()
    module = SimpleNamespace(__name__=__name__, Pickler=pickler)
    torch.save(obj, buffer, pickle_module=module, pickle_protocol=5)
    return buffer.getvalue()


def loads(data: bytes | bytearray, gpu: torch.device | None = None) -> Any:
    """Undo `dumps`. Tensors that were on a GPU go to `gpu`, or else to the CPU."""

    def place(storage: Any, location: str) -> Any:
        return storage.to(device=gpu) if gpu is not None and location.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def _exception_of(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


class ExceptionPickler(Pickler):
    def reducer_override(self, obj: object) -> Any:
        # pickle would call the class with `args`, which an __init__ of the script's own may not take.
        has_own_init = isinstance(type(obj).__init__, FunctionType)
        if isinstance(obj, BaseException) and has_own_init and type(obj).__reduce__ is BaseException.__reduce__:
            return _exception_of, (type(obj), obj.args), vars(obj)
        return super().reducer_override(obj)


def dump_exception(error: BaseException) -> bytes:
    """Return nothing for one that cannot be pickled. The caller has its text in any case."""
    try:
        return dumps(error, ExceptionPickler)
    except Exception as reason:
        log.debug("the exception cannot be sent: %s", reason)
        return b""


def load_exception(data: bytes) -> BaseException | None:
    try:
        error = loads(data) if data else None
    except Exception as reason:
        log.debug("the rank's exception cannot be read here: %s", reason)
        return None
    return error if isinstance(error, BaseException) else None
