"""Small arrays, collated as torch collates them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import default_collate

from safeddp.data.transport.collation import collate_small_arrays
from safeddp.patching.patcher import Patcher

pytestmark = pytest.mark.internals
DTYPES = st.sampled_from(["?", "u1", "u2", "i2", "i8", "f2", "f4", "f8", "g", "c8", ">f4", "S3"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)


def outcome(batch):
    try:
        tensor = default_collate(batch)
    except (TypeError, ValueError, RuntimeError) as error:
        return type(error)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.numpy().tobytes()


@given(st.data(), DTYPES, SHAPES)
def test_the_result_or_the_error_is_torchs(data, dtype, shape):
    alike = data.draw(st.lists(arrays.arrays(dtype, shape), min_size=1, max_size=3))
    batches = [alike, [each.T for each in alike], [*alike, data.draw(arrays.arrays(DTYPES, SHAPES))], [np.eye(2)[::-1]]]
    expected = list(map(outcome, batches))
    with Patcher() as patch:
        collate_small_arrays(patch)
        assert list(map(outcome, batches)) == expected
