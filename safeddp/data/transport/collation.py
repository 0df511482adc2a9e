"""Collating the small arrays of MONAI's metadata in one step. torch makes a tensor of each first, and stacks those."""

from typing import Any

import numpy as np
import torch

from safeddp.patching.patcher import Patcher

SMALL = 1024  # bytes; larger arrays are collated straight into the memory that carries the batch


def collate_small_arrays(patch: Patcher) -> None:
    table = torch.utils.data._utils.collate.default_collate_fn_map
    original = table[np.ndarray]

    def collate_arrays(batch: Any, *, collate_fn_map: object = None) -> Any:
        dtype, shape = batch[0].dtype, batch[0].shape
        is_plain = dtype.kind in "biuf" and dtype.isnative and 0 < batch[0].nbytes <= SMALL
        for each in batch:
            is_alike = type(each) is np.ndarray and each.dtype == dtype and each.shape == shape
            if not (is_plain and is_alike and each.flags.c_contiguous):
                return original(batch, collate_fn_map=collate_fn_map)
        return torch.from_numpy(np.array(batch))

    table[np.ndarray] = collate_arrays
    patch.callback(lambda: table[np.ndarray] is collate_arrays and table.update({np.ndarray: original}))
