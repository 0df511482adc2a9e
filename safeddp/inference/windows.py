"""`sliding_window_inference`."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import monai.inferers
import torch
import torch.nn.functional as F
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import compute_importance_map
from monai.utils import PytorchPadMode, ensure_tuple_rep, fall_back_tuple, look_up_option
from torch import Tensor
from tqdm import tqdm

from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.inference.bands import Grid
from safeddp.inference.blending import NAME, Blend, Predictions
from safeddp.inference.finishing import flatten
from safeddp.utils.meta_tensors import as_bytes, as_plain
from safeddp.utils.tree import map_tensors

_CHUNK = 1 << 24  # values, for the checksum
_COMPARED = "inputs", "roi_size", "overlap", "mode", "sigma_scale", "padding_mode", "cval", "roi_weight_map", "args"


def _checksum(tensor: Tensor) -> str:
    value, plain = 0, torch.atleast_1d(as_plain(tensor).detach())
    axis = max(range(plain.dim()), key=plain.size)
    for chunk in plain.chunk(plain.numel() // _CHUNK + 1, axis):
        value = zlib.crc32(as_bytes(chunk.cpu()).numpy().data, value)
    return f"{plain.dtype}{list(plain.shape)} with the checksum {value:08x}".removeprefix("torch.")


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return _checksum(value)
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_described, value))})"
    return str(value) if isinstance(value, (str, int, float)) or value is None else type(value).__name__


def _require_same(call: dict[str, Any], has_finish: bool) -> None:
    """Collective."""

    def describe() -> dict[str, str]:
        _check(call)
        values = {**{name: call[name] for name in _COMPARED}, **call["kwargs"], "finish": has_finish}
        values["device"] = torch.device(call["device"] or call["inputs"].device).type
        return {name: _described(each) for name, each in values.items()}

    for name, values in collectives.by_name(collectives.exchange(describe, NAME), "not given").items():
        collectives.require_same(
            values,
            f"With across_ranks=True, all ranks must give {NAME} the same {name}.",
            "Have each rank load the same case, with no eval_loader and no random transform, or use rank 0's: "
            "image = safeddp.broadcast(image). To give the ranks different cases, leave across_ranks out.",
        )


def _check(call: dict[str, Any]) -> None:
    inputs, roi = call["inputs"], call["roi_size"]
    if call["process_fn"] is not None or (call["buffer_steps"] or 0) > 0:
        raise SafeDDPError("With finish= or across_ranks=, there is no process_fn or buffer_steps. Leave it out.")
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.dim() > 2 and inputs.numel()):
        kind = f"{inputs.dtype}{list(inputs.shape)}" if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
        raise SafeDDPError(f"inputs must be a tensor of floats with a batch and a channel axis, but it is {kind}.")
    if isinstance(roi, Sequence) and len(roi) != inputs.dim() - 2:
        raise ValueError(
            f"roi_size {roi} needs inputs with {len(roi) + 2} axes, but their shape is {list(inputs.shape)}."
        )
    if not all(0 <= each < 1 for each in ensure_tuple_rep(call["overlap"], inputs.dim() - 2)):
        raise ValueError(f"overlap must be >= 0 and < 1, got {call['overlap']}.")
    if call["sw_batch_size"] < 1:
        raise ValueError(f"sw_batch_size must be 1 or more, got {call['sw_batch_size']}.")


def _predictions(call: dict[str, Any], grid: Grid, share: range, pad: list[int], roi: Sequence[int]) -> Predictions:
    def padded(volume: Tensor) -> Tensor:
        mode = look_up_option(call["padding_mode"], PytorchPadMode)
        return F.pad(as_plain(volume), pad, mode, call["cval"]) if any(pad) else as_plain(volume)

    def cut(volume: Tensor, places: list[list[slice]]) -> Tensor:
        return torch.cat([volume[tuple(each)] for each in places]).to(call["sw_device"] or inputs.device)

    inputs, kwargs, size = padded(call["inputs"]), dict(call["kwargs"]), call["sw_batch_size"]
    condition = None if (given := kwargs.pop("condition", None)) is None else padded(given)
    for start in tqdm(range(0, len(share), size), disable=not call["progress"] or share.start > 0):
        numbers = share[start : start + size]
        places = [[slice(image, image + 1), slice(None), *box] for image, box in map(grid.window, numbers)]
        if condition is not None:
            kwargs["condition"] = cut(condition, places)
        output = call["predictor"](cut(inputs, places), *[places] * bool(call["with_coord"]), *call["args"], **kwargs)
        keys, outputs = flatten(output, roi, len(numbers), "the predictor")
        for row, number in enumerate(numbers):
            yield number, keys, [each[row : row + 1] for each in outputs]
        del output, outputs  # before the predictor makes the next


def sliding_window_inference(
    inputs: Tensor,
    roi_size: Sequence[int] | int,
    sw_batch_size: int,
    predictor: Callable[..., Any],
    *args: Any,
    finish: Callable[[Any], Any] | None = None,
    across_ranks: bool = False,
    **options: Any,
) -> Any:
    """MONAI's function of this name, for volumes whose logits are too large, or that all ranks should share.

    With either new option grad is off, the predictor's outputs must have the window's size, and there is no
    `process_fn` or `buffer_steps`.

    Args:
        inputs: The images, with a batch and a channel axis. A MetaTensor's metadata goes to the result.
        roi_size: The window's spatial size.
        sw_batch_size: Windows in one call of the predictor.
        predictor: Returns a tensor, or a tuple or dict of them.
        args: MONAI's further arguments.
        finish: A function of the blended outputs that works voxel by voxel, such as an argmax or a threshold. It is
            applied to each band of the volume once that is complete, so the whole volume's logits never exist.
        across_ranks: Collective. The ranks divide the windows of one and the same `inputs`, and all get the result.
        options: MONAI's options, such as `overlap`, `mode` and `device`.

    Example:
        labels = safeddp.sliding_window_inference(image, (96, 96, 96), 4, model, finish=lambda x: x.argmax(1).byte())
    """
    stock = monai.inferers.sliding_window_inference
    if finish is None and not across_ranks:
        return stock(inputs, roi_size, sw_batch_size, predictor, *args, **options)
    bound = inspect.signature(stock).bind(inputs, roi_size, sw_batch_size, predictor, *args, **options)
    bound.apply_defaults()
    call, (rank, size) = bound.arguments, ranks.world() if across_ranks else (0, 1)
    if across_ranks:
        collectives.require_allowed("sliding_window_inference(across_ranks=True)")
    _require_same(call, finish is not None) if size > 1 else _check(call)

    spatial, device = inputs.shape[2:], torch.device(call["device"] or inputs.device)
    roi = [int(each) for each in fall_back_tuple(roi_size, spatial)]
    missing = [max(window - length, 0) for window, length in zip(roi, spatial, strict=True)]
    kept = tuple(slice(each // 2, each // 2 + length) for each, length in zip(missing, spatial, strict=True))
    pad = [side for each in reversed(missing) for side in (each // 2, each - each // 2)]
    overlaps = ensure_tuple_rep(call["overlap"], len(roi))
    grid = Grid(len(inputs), list(map(max, roi, spatial)), roi, overlaps, size)
    if (weights := call["roi_weight_map"]) is None:
        weights = compute_importance_map(tuple(roi), call["mode"], call["sigma_scale"], device, inputs.dtype)
    weights = as_plain(torch.as_tensor(weights)).to(device, inputs.dtype).reshape(roi)
    blend = Blend(grid, rank, weights, kept, len(inputs), finish)
    predictions = _predictions(call, grid, grid.shares[rank], pad, roi)
    with torch.no_grad():
        blend.across_ranks(predictions, ranks.context().device) if size > 1 else blend.add(predictions)
    if not (isinstance(inputs, MetaTensor) and get_track_meta()):
        return blend.result()
    # As in MONAI, a MetaTensor's logits are float32.
    return map_tensors(lambda each: MetaTensor(each if finish else each.float()).copy_meta_from(inputs), blend.result())
