"""Checking that the ranks give DDP the same model."""

import inspect
import itertools

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeddp.distributed import collectives
from safeddp.errors import DesyncError
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import by_rank, user_line


def _parameters(module: nn.Module) -> list[tuple[str, str]]:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [
        (name, f"{each.dtype}{list(each.shape)}".removeprefix("torch."))
        for name, each in module.named_parameters()
        if each.requires_grad and name not in ignored and not nn.parameter.is_lazy(each)
    ]


def _compare(module: nn.Module) -> None:
    models = collectives.exchange(lambda: _parameters(module), "DistributedDataParallel()")
    for position, row in enumerate(itertools.zip_longest(*models, fillvalue=("", "no such parameter"))):
        if len({layout for _, layout in row}) > 1:  # names may differ, as under torch.compile on some ranks
            raise DesyncError(
                f"the ranks' models differ, first in trainable parameter {position + 1}.\n"
                f"{by_rank(enumerate(f'{name} {layout}'.strip() for name, layout in row))}\n  {user_line()}\n"
                "Build the model with the same options on every rank, and freeze the same parameters. Look for a size "
                "that is computed from a rank's own share of the data."
            )


def compare_models(patch: Patcher) -> None:
    def ddp_init(original: Function, /, *args: object, **kwargs: object) -> None:
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        on_all_ranks = call.get("process_group") in (None, dist.group.WORLD) and call.get("device_mesh") is None
        if on_all_ranks and call.get("init_sync", True):
            _compare(call["module"])
        original(*args, **kwargs)

    patch.wrap(DistributedDataParallel, "__init__", ddp_init)
