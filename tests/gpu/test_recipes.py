"""The mixed-precision recipe of docs/recipes.md on NCCL ranks."""

import pytest
import torch

from tests.manual.test_recipes import check_mixed_precision, with_mixed_precision

pytestmark = pytest.mark.gpu


def test_accumulation_with_mixed_precision(gpus):
    results = gpus.on_ranks(lambda rank: with_mixed_precision(torch.float32))
    check_mixed_precision(results, torch.float16, 3e-3, torch.float32)
