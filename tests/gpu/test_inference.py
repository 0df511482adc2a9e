"""map_cases and sliding windows on NCCL ranks."""

import pytest
import torch

import safeddp
from tests.helpers import failure
from tests.inference.test_windows import compare, labels

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


def infer(rank, folder):
    for shape, options in ((1, 1, 13, 9, 3), {}), ((1, 1, 9, 5, 5), {"device": "cpu"}), ((1, 1, 4, 4, 4), {}):
        for new in {}, {"finish": labels}:
            compare((shape, [4] * 3, 3, "tuple", {"mode": "gaussian", **options}), "cuda", across_ranks=True, **new)

    def on_gpu(case, *_):
        return torch.full([2], case, device="cuda")

    found = [safeddp.map_cases(on_gpu, range(3), progress=False, **options) for options in ({}, {"out": folder})]
    return [(each.is_cpu, each.sum().item()) for results in found for each in results]


def test_windows_equal_monais_and_results_come_to_the_cpu(gpus, tmp_path):
    assert gpus.on_ranks(infer, tmp_path / "out") == [[(True, 0), (True, 2), (True, 4)] * 2] * 2


def breaks_its_gpu(rank):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def function(case):
        torch.ones(1, device="cuda")
        if rank:
            torch.cuda.synchronize, breaks_its_gpu.real = fail, torch.cuda.synchronize
            fail()

    found = failure(safeddp.map_cases, function, range(500), progress=False)
    torch.cuda.synchronize = getattr(breaks_its_gpu, "real", torch.cuda.synchronize)
    return found


def test_a_rank_whose_gpu_is_broken_does_not_use_up_the_cases(gpus):
    assert ["Its GPU is broken since case 1 failed" in each for each in gpus.on_ranks(breaks_its_gpu)] == [True] * 2
