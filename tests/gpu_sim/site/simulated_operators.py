"""Computes each CUDA operator with the CPU's kernel, over the same memory."""

import contextlib
import ctypes
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_simulator = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")
aten = torch.ops.aten

# The real code of these only allocates, makes a view or copies bytes.
_KEPT = (
    *("empty", "resize_", "_resize_output", "set_", "is_set_to", "record_stream", "_efficientzerotensor"),
    *("as_strided", "view", "_reshape_alias", "unfold", "_nested"),
    *("is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
)
# These have no entry of their own for CUDA, and choose a kernel in C++.
_CHOOSE_A_KERNEL = ("aten::convolution", "aten::convolution_backward")
_MAY_MIX_DEVICES = ("index", "_index_put_impl_", "_foreach_", "_fused_", "_ctc_loss")


def _on_host(value):
    """Return the CPU's counterpart of an argument. A tensor's shares its memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        alias, value.storage_offset(), value.shape, value.stride()
    )


def _compute_on_host(function, device, args, kwargs):
    originals = {}

    def to_host(value):
        counterpart = _on_host(value)
        originals[id(counterpart)] = value, counterpart
        return counterpart

    def to_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in originals:  # changed in place, or filled as `out`, which may have resized it
            target = originals[id(result)][0]
            if target.shape == result.shape:
                return target
            target.resize_(result.shape)
        else:
            target = torch.empty_like(result, device=device)
        _on_host(target).copy_(result)
        return target

    _simulator.sim_await_turn()
    return tree_map(to_device, function(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


@contextlib.contextmanager
def _as_a_kernel():
    """Subclasses, autograd and autocast have had their turn before a kernel runs."""
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def _drawing_from(generator):
    """Make the CPU's draws depend on a CUDA generator's state alone, and advance that."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        generator.set_offset(generator.get_offset() + 4)
        yield


def _needs_values(operator, args):
    """Tell whether the real operator makes the host wait, to learn its result or that result's size."""
    if operator.overloadpacket is aten.index:
        return any(each is not None and each.is_cuda and each.dtype == torch.bool for each in args[1])
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(operator.tags)


def _kernel(operator, function, real_kernel):
    may_mix = operator.__name__.startswith(_MAY_MIX_DEVICES)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def kernel(keys, *args, **kwargs):
        with _as_a_kernel():
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            devices = {each.device for each in tensors if each.is_cuda or each.dim()}
            if len(devices) > 1 and not may_mix:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {devices}")
            device = next((each for each in devices if each.type == "cuda"), kwargs.get("device"))
            if real_kernel is not None:  # for its checks of dtypes and shapes
                real_kernel.call_boxed(keys, *args, **kwargs)
            if _needs_values(operator, args):
                torch.cuda.current_stream(device).synchronize()
            if not is_random:
                return _compute_on_host(function, device, args, kwargs)
            with _drawing_from(kwargs.get("generator") or torch.cuda.default_generators[device.index]):
                return _compute_on_host(function, device, args, kwargs)

    return kernel


def _summing_in_float32(convolution):
    """As cuDNN does. The CPU's own float16 kernels are also far slower."""

    def cast(values, old, new):
        return tree_map(lambda each: each.to(new) if getattr(each, "dtype", None) == old else each, values)

    def convolve(*args):
        is_half = {each.dtype for each in args if isinstance(each, torch.Tensor)} == {torch.half}
        return (
            cast(convolution(*cast(args, torch.half, torch.float)), torch.float, torch.half)
            if is_half
            else convolution(*args)
        )

    return convolve


def _copy(keys, target, source, non_blocking=False):
    with _as_a_kernel():
        if target.device == source.device:
            return _compute_on_host(aten.copy_.default, target.device, (target, source), {})
        # The real code, with its real waits. It is registered for every backend, and launches no kernel itself.
        return aten.copy_.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), target, source, non_blocking)


def register(formulas):
    """`formulas` holds, by name, a function for each operator that the CPU lacks or does differently."""
    torch.cuda._sleep = lambda cycles: _simulator.sim_stall(ctypes.c_double(cycles / 1e9))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding kernels
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            if namespace != "aten" or name.startswith(_KEPT):
                continue
            if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA") or full_name in _CHOOSE_A_KERNEL:
                base, _, overload = name.partition(".")
                operator = getattr(getattr(aten, base), overload or "default")
                is_checked = name in formulas and name.startswith("batch_norm") and hasattr(torch.library, "get_kernel")
                real_kernel = torch.library.get_kernel(full_name, "CUDA") if is_checked else None
                function = _summing_in_float32(operator) if full_name in _CHOOSE_A_KERNEL else operator
                _library.m.impl(name, "CUDA", _kernel(operator, formulas.get(name, function), real_kernel), True)
        _library.m.impl("copy_", "CUDA", _copy, True)


# Their host code needs cuBLAS, or reads what a kernel has written.
_NEED_A_GPU = (*_CHOOSE_A_KERNEL, "aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::nonzero")
_stand_ins = torch.library.Library("aten", "IMPL")


def _only_allocating(operator):
    layouts = {}

    def kernel(*args):
        if operator is aten.nonzero.default:  # as if all were true, and the GPU had told so at once
            return args[0].new_zeros(args[0].numel(), args[0].dim(), dtype=torch.int64)
        key = tuple(each.shape if isinstance(each, torch.Tensor) else repr(each) for each in args)
        if key not in layouts:
            layouts[key] = operator(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in args))
        if isinstance(found := layouts[key], torch.Tensor):
            return args[0].new_empty(found.shape)
        return tuple(each if each is None else args[0].new_empty(each.shape) for each in found)

    return kernel


def stop_computing():
    """From now on, torch's own host code launches kernels and collectives that do nothing, so all values are wrong."""
    torch.cuda.synchronize()
    _simulator.sim_skip_collectives()
    _library._destroy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding kernels
        for name in _NEED_A_GPU:
            operator = getattr(aten, name.partition("::")[2]).default
            _stand_ins.impl(operator, _only_allocating(operator), "CUDA")
        _stand_ins.impl("_index_put_impl_", lambda target, *_: target, "CUDA")  # whose sort asks about the GPU
