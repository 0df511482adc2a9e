"""`torch.compile` in a rehearsal: it traces as in the real job, and builds no kernels.

CPU kernels take minutes to build, and show nothing about a GPU's. Switching compilation off would hide faults of
tracing, and would break scripts that use the compiled wrapper's `_orig_mod`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from safeddp.patching import patches
from safeddp.patching.import_hooks import after_import
from safeddp.utils.messages import is_framework_code


def _run_graph_eagerly(
    original: Callable[..., Any], /, model_: torch.fx.GraphModule, example_inputs_: Sequence[Any], *_: Any, **__: Any
) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(model_, list(example_inputs_))


@contextlib.contextmanager
def traced_without_kernels(virtual: Mapping[ModuleType, Mapping[str, Any]]) -> Iterator[None]:
    """`virtual` holds the attributes of torch's modules that differ for the script."""

    def load_attr(original: Callable[..., None], tracer: Any, attribute: Any, /) -> None:
        # Dynamo reads attributes from its own frames, so it would see no GPU, and its guards on them would fail.
        from torch._dynamo.variables import PythonModuleVariable, TensorVariable, VariableTracker

        name, owner = getattr(attribute, "argval", attribute), tracer.stack[-1]  # older torch passes an instruction
        in_script = not is_framework_code(tracer.f_globals.get("__name__", ""), tracer.f_code.co_filename)
        if name == "is_cuda" and in_script and isinstance(owner, TensorVariable):
            value = True
        elif isinstance(owner, PythonModuleVariable) and name in virtual.get(owner.value, ()):
            value = virtual[owner.value][name] if in_script else getattr(owner.value, name)
        else:
            original(tracer, attribute)
            return
        tracer.pop()
        tracer.push(VariableTracker.build(tracer, value))  # with no source, it gets no guard

    with contextlib.ExitStack() as stack:

        def patch_inductor(module: ModuleType) -> None:
            # Below torch.compile, which then still checks `mode` and `options`, however it is called.
            stack.enter_context(patches.wrapped(module, "compile_fx", _run_graph_eagerly))

        def patch_dynamo(module: ModuleType) -> None:
            stack.enter_context(patches.wrapped(module.InstructionTranslatorBase, "_load_attr", load_attr))

        stack.enter_context(after_import("torch._inductor.compile_fx", patch_inductor))
        stack.enter_context(after_import("torch._dynamo.symbolic_convert", patch_dynamo))
        yield
