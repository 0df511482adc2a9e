"""What a file can do with the classes beyond torch's list. The only address used is a marker's, in this process."""

import argparse
import collections
import enum
import io
import pickle
import sys
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as hnp
from monai.data import MetaTensor
from monai.utils import enums

import safeddp
from safeddp.checkpoint.numpy_values import RECONSTRUCT, SCALAR
from safeddp.checkpoint.unpickler import plain_data_allowed
from tests.helpers import failure

pytestmark = pytest.mark.internals
MARKER = ["marker"]
ADDRESS = id(MARKER).to_bytes(8, sys.byteorder)


class Call:
    """Pickles as `function(*args)`, which is then given `state`."""

    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def dumped(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def load(data, **options):
    return torch.load(io.BytesIO(data), **options)


def checked(data):
    with plain_data_allowed():
        return load(data, weights_only=True)


def dtype(code, subarray=None, fields=None, size=-1, flags=0):
    return Call(np.dtype, code, False, True, state=(3, "|", subarray, fields and tuple(fields), fields, size, 1, flags))


def array(kind, data=ADDRESS, shape=(1,)):
    return Call(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, shape, kind, False, data))


def many_fields():
    kind = np.dtype("S0")
    for _ in range(15):
        kind = np.dtype([("a", kind), ("b", kind)])
    return kind


INTERFACE = {"__array_interface__": {"data": (id(MARKER), True), "typestr": "|u1", "shape": (1,), "version": 3}}
FROM_TYPE = torch._tensor._rebuild_from_type_v2
POINTER = np.ndarray, torch.Tensor, ((1,), "O", ADDRESS), {}
UNSAFE = {
    "pointer": (Call(np.ndarray, (1,), "O", ADDRESS), "call of numpy.ndarray"),
    "strides": (Call(np.ndarray, (2,), "u1", b"ab", 0, (-1,)), "call of numpy.ndarray"),
    "indirect call": (Call(FROM_TYPE, *POINTER), "a call whose arguments"),
    "twice indirect call": (Call(FROM_TYPE, FROM_TYPE, torch.Tensor, POINTER, {}), "a call whose arguments"),
    "class as a method": (Call(collections.OrderedDict, state={"to": np.ndarray}), "attribute 'to'"),
    "object array": (np.array([None]), "object array"),
    "object field": (np.zeros(1, [("a", [("b", "O", 2)])]), "object array"),
    "object field by name": (Call(np.dtype, [("a", "O")]), "object array"),
    "object scalar": (Call(SCALAR, np.dtype("O"), ADDRESS), "object array"),
    "empty object array": (Call(RECONSTRUCT, np.ndarray, (1,), "O"), "a shape and no data"),
    "object flag": (array(dtype("V8", size=8, flags=63)), "false flags"),
    "field outside": (array(dtype("V8", fields={"a": (np.dtype("i8"), 64)}, size=8)), "malformed"),
    "field before": (array(dtype("V8", fields={"a": (np.dtype("i8"), -8)}, size=8)), "malformed"),
    "subarray outside": (dtype("V8", subarray=(np.dtype("i8"), (64,)), size=8), "false size"),
    "size": (dtype("V8", size=64), "false size"),
    "many fields": (many_fields(), "more than 10,000 fields"),
    "dtype still open": (array(Call(np.dtype, "V8", False, True)), "not plain data"),
    "short array": (array(np.dtype("i8"), shape=(64,)), "does not fit"),
    "short scalar": (Call(SCALAR, np.dtype("i8"), b"a"), "does not fit"),
    "namespace interface": (argparse.Namespace(**INTERFACE), "__array_interface__"),
    "dict interface": (Call(collections.OrderedDict, state=INTERFACE), "__array_interface__"),
    "interface in pairs": (Call(collections.OrderedDict, state=[*INTERFACE.items()]), "not in a dict"),
    "tensor interface": (Call(FROM_TYPE, torch.Tensor, MetaTensor, (), INTERFACE), "__array_interface__"),
    "cuda interface": (Call(MetaTensor, argparse.Namespace(__cuda_array_interface__={})), "__cuda_array_interface__"),
    "new enum": (Call(enum.Enum, "Made", "a b"), "enum.Enum"),
    "enum with arguments": (Call(enums.TraceKeys, "Made", "a b"), "call of TraceKeys"),
    "changed enum": (Call(enums.TraceKeys, "id", state={"_value_": "other"}), "TraceKeys"),
    "getattr": (Call(getattr, torch.ones(1), "data_ptr"), "builtins.getattr"),
    "huge bytes": (Call(bytes, 10), "call of bytes"),
}
if hasattr(np.dtypes, "StringDType"):
    UNSAFE["string pointers"] = Call(np.dtype, "T", False, True), "not plain data"


@pytest.mark.parametrize("case", UNSAFE)
def test_what_is_not_plain_data_is_refused_with_the_cause(tmp_path, case):
    value, cause = UNSAFE[case]
    torch.save({"x": value}, tmp_path / "last.pt")
    with pytest.raises(safeddp.CheckpointError, match=f"holds .*{cause}.*trust=True"):
        safeddp.load_checkpoint(tmp_path / "last.pt")


def test_allowing_the_class_itself_would_follow_the_pointer(two_ranks):
    data = dumped(UNSAFE["pointer"][0])
    with torch.serialization.safe_globals([np.ndarray]):
        assert load(data)[0] is MARKER
    for message in two_ranks(failure, load, dumped(UNSAFE["strides"][0])):
        assert "safeddp does not load a call of numpy.ndarray" in message


@pytest.mark.parametrize("value", [np.dtype("V8"), np.ones(2)], ids=["dtype", "array"])
def test_a_value_cannot_be_changed_once_it_is_made(value):
    state = pickle.dumps(value.__reduce__()[2], 2)[2:-1]
    data = pickle.dumps(value, 2)[:-1] + state + pickle.BUILD + pickle.STOP
    assert repr(pickle.loads(data)) == repr(value)
    with plain_data_allowed(), pytest.raises(pickle.UnpicklingError, match="changed after it was made"):
        torch._weights_only_unpickler.load(io.BytesIO(data))


def assert_as_with_full_pickle(value):
    for zipped in (True, False):
        data = dumped(value, _use_new_zipfile_serialization=zipped)
        assert repr(checked(data)) == repr(load(data, weights_only=False))
    return checked(data), load(data, weights_only=False)


@given(hnp.arrays(hnp.nested_dtypes(max_leaves=4), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_arrays_scalars_and_dtypes_of_plain_data_load(value):
    ours, stock = assert_as_with_full_pickle([value, value.T, value.dtype, *value.ravel()[:1]])
    for one, other in zip(ours, stock, strict=True):
        assert (type(one), np.dtype(getattr(one, "dtype", one))) == (type(other), getattr(other, "dtype", other))
    assert (ours[0].flags.writeable, ours[1].strides) == (True, stock[1].strides)


def test_rarer_plain_values_load():
    arguments = argparse.Namespace(kind=np.ndarray, empty=argparse.Namespace(), __file__="config.py")
    ours, _ = assert_as_with_full_pickle(
        [
            np.zeros(2, np.dtype([(("title", "a"), "u1"), ("b", ">f8", (2, 3))], align=True)),
            np.zeros(2, np.dtype(("i2", [("low", "i1"), ("high", "i1")]))),
            np.zeros(2, np.dtype("f4", metadata={"unit": "mm"})),
            [np.timedelta64(3, "25ms"), np.dtype("M8"), np.str_(""), np.void(b"ab"), np.longdouble(1)],
            {np.int64(1): (np.ndarray, MetaTensor, enums.TraceKeys, enums.TraceKeys.ID, enums.InterpolateMode.AREA)},
            [arguments, Path("a/b"), PureWindowsPath("c:/a"), b"", "cRb", 82, 98, 99],  # the last are opcodes too
        ]
    )
    assert (ours[0].dtype.isalignedstruct, ours[2].dtype.metadata) == (True, {"unit": "mm"})


class Doubled:
    def __setstate__(self, state):
        self.values = state["values"] * 2


def test_what_the_user_allowed_loads_as_in_stock_and_beside_ours():
    users = [RECONSTRUCT, np.ndarray, np.dtype, np.dtypes.ObjectDType, np.dtypes.VoidDType, np.matrix, Doubled]
    own = Doubled()
    own.values = np.array([1, "a"], object)
    content = [own, np.zeros(1, [("a", "O")]), own.values.view(np.matrix)]
    with torch.serialization.safe_globals(users):
        stock = load(dumped(content))
        ours = checked(dumped([*content, np.float32(1), np.arange(2)]))
    assert repr([ours[0].values, *ours[1:]]) == repr([stock[0].values, *stock[1:], np.float32(1), np.arange(2)])
    with torch.serialization.safe_globals([(str, "pathlib.PureWindowsPath"), (str, "pathlib._local.PureWindowsPath")]):
        assert checked(dumped(PureWindowsPath("a"))) == "a"


def test_uses_may_end_in_any_order():
    stock, first, second = torch._weights_only_unpickler.Unpickler.load, plain_data_allowed(), plain_data_allowed()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert load(dumped(np.float32(1))) == 1
    second.__exit__(None, None, None)
    assert torch._weights_only_unpickler.Unpickler.load is stock
