"""`torch.compile` in a rehearsal: it traces as in the real job, and builds no kernels.

CPU kernels take minutes to build, and show nothing about a GPU's. Switching compilation off would hide faults of
tracing, and would break scripts that use the compiled wrapper's `_orig_mod`.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal.virtual_cuda import sees_gpus
from safeddp.utils.messages import is_framework_code


def _run_graph_eagerly(
    original: Function, /, model_: torch.fx.GraphModule, example_inputs_: Sequence[Any], *_: object, **__: object
) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(model_, list(example_inputs_))


def trace_without_kernels(patch: Patcher, virtual: Mapping[ModuleType, Mapping[str, Any]]) -> None:
    """`virtual` holds the attributes of torch's modules that differ for the script."""

    def load_attr(original: Function, tracer: Any, attribute: Any, /) -> None:
        # Dynamo reads attributes from its own frames, so it would see no GPU, and its guards on them would fail.
        variables = torch._dynamo.variables
        name, owner = getattr(attribute, "argval", attribute), tracer.stack[-1]  # older torch passes an instruction
        in_script = not is_framework_code(tracer.f_globals.get("__name__", ""), tracer.f_code.co_filename)
        if name == "is_cuda" and in_script and isinstance(owner, variables.TensorVariable):
            value = True
        elif isinstance(owner, variables.PythonModuleVariable) and name in virtual.get(owner.value, ()):
            is_virtual = sees_gpus(tracer.f_globals, tracer.f_code)
            value = virtual[owner.value][name] if is_virtual else getattr(owner.value, name)
        else:
            original(tracer, attribute)
            return
        tracer.pop()
        tracer.push(variables.VariableTracker.build(tracer, value))  # with no source, it gets no guard

    def wrap_compiler(module: ModuleType) -> None:
        patch.wrap(module, "compile_fx", _run_graph_eagerly)

    def wrap_tracer(module: ModuleType) -> None:
        patch.wrap(module.InstructionTranslatorBase, "_load_attr", load_attr)

    # Below torch.compile, which then still checks `mode` and `options`, however it is called.
    patch.enter_context(after_import("torch._inductor.compile_fx", wrap_compiler))
    patch.enter_context(after_import("torch._dynamo.symbolic_convert", wrap_tracer))
