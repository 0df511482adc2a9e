"""Finding a loss that depends on the order of its rows, and so is wrong on the ranks' batches laid end to end.

A loss that is right there hardly ever does. CLIP's `arange` labels and SimCLR's `chunk(2)` do.
"""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safeddp.distributed import collectives
from safeddp.training.loss_arguments import OPERATION, holds_cases
from safeddp.utils.generators import global_state, globals_restored
from safeddp.utils.messages import is_framework_code
from safeddp.utils.tree import map_tensors, tensors_in

GROSS = 0.25  # a relative change of the gradient; another pairing of the rows gives about 1
_ORDERS = 6
_NARROW = 16  # values in a row that may be labels, times or events

REFUSAL = f"""\
{OPERATION} cannot gather this loss, since it depends on the order of its rows. It would get rank 0's rows, then rank \
1's, and so on, and give another gradient than one process.
  Labels that number the rows: make them inside the loss, as in F.cross_entropy(a @ b.T, torch.arange(len(a))).
  Two views in one tensor: pass each as an argument, as in loss(*model(torch.cat([view1, view2])).chunk(2)).
If any order is fine, as where each row's negative is the next, write sync_loss(loss, check_order=False)."""


def _names_in(code: CodeType) -> set[str]:
    return {
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)),
    }


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that also gives a function its own closure and globals, where a memory bank may be."""
    if id(value) in memo or isinstance(value, ModuleType):
        return memo.get(id(value), value)
    if isinstance(value, functools.partial):
        return functools.partial(_copy(value.func, memo), *_copy(value.args, memo), **_copy(value.keywords, memo))
    if isinstance(value, MethodType):
        return MethodType(_copy(value.__func__, memo), copy.deepcopy(value.__self__, memo))
    if not isinstance(value, FunctionType):
        made = copy.deepcopy(value, memo)
        if isinstance(made, nn.Module) and isinstance(value.forward, MethodType):
            vars(made)["forward"] = _copy(value.forward, memo)
        return made
    if is_framework_code(value.__globals__.get("__name__", ""), value.__code__.co_filename):
        return value
    closure, namespace = value.__closure__ or (), dict(value.__globals__)
    cells = tuple(CellType() for _ in closure)
    made = memo[id(value)] = FunctionType(value.__code__, namespace, None, _copy(value.__defaults__, memo), cells)
    made.__kwdefaults__ = _copy(value.__kwdefaults__, memo)
    vars(made).update(_copy(dict(vars(value)), memo))
    for cell, original in zip(cells, closure, strict=True):
        cell.cell_contents = _copy(original.cell_contents, memo)
    namespace.update({name: _copy(namespace[name], memo) for name in _names_in(value.__code__) & namespace.keys()})
    return made


def _tie_keys(tensor: Tensor) -> list[Sequence[object]]:
    rows = tensor.detach().reshape(len(tensor), -1)
    if rows.shape[1] <= _NARROW and not tensor.requires_grad:
        return rows.T.tolist()
    return [list(map(tuple, rows[:, :: rows.shape[1] // _NARROW | 1].tolist()))]


def orders_keeping_ties(keys: Sequence[Sequence[object]], count: int) -> list[list[int]]:
    """Return other orders of the rows, in which those that tie in any key keep theirs, as a Cox loss needs."""
    generator, found = random.Random(0), []
    for _ in range(_ORDERS):
        places: list[float] = []
        latest: list[dict[object, float]] = [{} for _ in keys]
        for row in range(count):
            after = max((seen.get(key[row], 0.0) for key, seen in zip(keys, latest, strict=True)), default=0.0)
            places.append(after + generator.random())
            for key, seen in zip(keys, latest, strict=True):
                seen[key[row]] = places[row]
        found.append(sorted(range(count), key=places.__getitem__))
    return [each for each in found if each != sorted(each)]


class _CopyingResults(TorchFunctionMode):
    """deepcopy refuses a tensor that was computed from a parameter, such as CLIP's `logit_scale.exp()`."""

    def __torch_function__(self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _copy_of(loss: Callable[..., Any]) -> Any:
    with _CopyingResults():
        return _copy(loss, {})


class _StableSorts(TorchFunctionMode):
    """By default CUDA may put ties in any order."""

    def __torch_function__(self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort) and args:
            named = dict(zip(("dim", "descending"), args[1:], strict=False))
            return func(args[0], **{**named, **(kwargs or {}), "stable": True})
        return func(*args, **kwargs or {})


def _generator_states(gpus: list[int]) -> object:
    state = global_state()
    of_torch = [each.tolist() for each in (state["torch"], *map(torch.cuda.get_rng_state, gpus))]
    return of_torch, state["python"], state["numpy"]


def _evaluate(loss: Callable[..., Any], arguments: Any, order: list[int]) -> tuple[float, Tensor]:
    """Return the loss of the rows in this order, and its gradient by the rows in their own."""
    leaves = []

    def reorder(tensor: Tensor) -> Tensor:
        own = tensor.detach().requires_grad_(tensor.requires_grad)
        leaves.extend([own] * (own.requires_grad and holds_cases(tensor)))
        return own[order] if holds_cases(tensor) else own.clone()

    args, kwargs = map_tensors(reorder, arguments)
    with _StableSorts():
        value = torch.stack([each.sum().double() for each in tensors_in(loss(*args, **kwargs)) if each.requires_grad])
    gradients = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
    return value.sum().item(), torch.cat([each.flatten().float() for each in gradients])


def _depends_on_order(loss: Callable[..., Any], trial: Any, arguments: Any, gpus: list[int]) -> bool | None:
    batches = list(filter(holds_cases, tensors_in(arguments)))
    unchanged = list(range(len(batches[0])))
    orders = orders_keeping_ties([key for each in batches for key in _tie_keys(each)], len(unchanged))
    if len(orders) < 2:
        return None
    before = _generator_states(gpus)
    value, gradient = _evaluate(trial, arguments, unchanged)
    if _generator_states(gpus) != before:  # other rows get other draws
        return False
    if not 0 < gradient.norm() < float("inf"):
        return None

    def change(callee: Callable[..., Any], order: list[int]) -> float:
        other_value, other = _evaluate(callee, arguments, order)
        return float((other - gradient).norm() / gradient.norm()) * (abs(other_value - value) > 1e-6 * abs(value))

    changes = [change(_copy_of(loss), order) for order in orders]
    if sum(each > GROSS for each in changes) < max(2, len(orders) / 2):
        return False
    # A loss with a generator of its own changes from call to call too.
    return max(changes) > 3 * max(change(trial, unchanged) for _ in range(_ORDERS))


def depends_on_order(loss: Callable[..., Any], arguments: object) -> bool | None:
    """Collective. Try copies of `loss` on other orders of the gathered rows. None if this batch cannot tell."""
    trial = None
    verdict: bool | None = False
    gpus = sorted({each.device.index for each in tensors_in(arguments) if each.is_cuda})
    with globals_restored(), torch.random.fork_rng(gpus):
        with contextlib.suppress(Exception):  # what cannot be copied is not tried
            trial = _copy_of(loss)
        if all(collectives.exchange(lambda: trial is not None, OPERATION)):  # since the loss may communicate
            with contextlib.suppress(Exception):  # the real call raises the loss's own errors
                verdict = _depends_on_order(loss, trial, arguments, gpus)
    verdicts = collectives.exchange(lambda: verdict, OPERATION)
    return None if None in verdicts else all(verdicts)
