"""What `sync_loss` adds to a UNet's training step on two ranks, against the same loss on each rank's own batch.

A step is too noisy to resolve a percent, so the loss's forward and backward are also timed alone.
"""

import functools
import statistics
import time

import torch
import torch.distributed as dist
from monai import losses
from monai.networks.nets import UNet
from timing import interleave, ratio

import safeddp

BATCH = {"to_onehot_y": True, "softmax": True, "batch": True}


class OwnForward(losses.DiceCELoss):
    def forward(self, input, target):
        return super().forward(input, target)


LOSSES = {
    "Dice": losses.DiceLoss(**BATCH),
    "DiceCE": losses.DiceCELoss(**BATCH),
    "DiceFocal": losses.DiceFocalLoss(**BATCH),
    "generalized Dice": losses.GeneralizedDiceLoss(**BATCH),
    "Tversky": losses.TverskyLoss(**BATCH),
    "DiceCE with its own forward, gathered": OwnForward(**BATCH),
}


def seconds(loss, predict, labels):
    dist.barrier()
    start = time.perf_counter()
    value = loss(predict(), labels)
    value.backward()
    value.item()
    return time.perf_counter() - start


def main_worker(local_rank):
    device, lines = safeddp.context().device, []
    model = safeddp.prepare(UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2))
    for side, rounds in (32, 60), (64, 20):
        images = torch.randn(2, 1, side, side, side, device=device)
        labels, logits = (images > 0).float(), model(images)
        logits.sum().backward()
        for name, loss in LOSSES.items():
            pair = {"synced": safeddp.sync_loss(loss), "stock": loss}
            steps, alone = (
                interleave({key: functools.partial(seconds, each, predict, labels) for key, each in pair.items()}, n)
                for predict, n in [(functools.partial(model, images), rounds), (logits.detach().requires_grad_, 100)]
            )
            step = statistics.median(steps["stock"])
            extra = statistics.median(a - b for a, b in zip(alone["synced"], alone["stock"], strict=True))
            lines.append(
                f"{side} voxels a side, {name}: {extra * 1e3:+.2f} ms, {extra / step:+.1%} of a step of "
                f"{step * 1e3:.0f} ms; step / stock's {ratio(steps['synced'], steps['stock'])}"
            )
    return lines


if __name__ == "__main__":
    print(*safeddp.launch(main_worker, nprocs=2)[0], sep="\n")
