"""Batches that cross through memfds equal those that stock torch sends."""

import gc
import multiprocessing
import os
import pickle
import resource
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor, ThreadDataLoader, decollate_batch, pad_list_data_collate
from monai.data import DataLoader as MonaiLoader
from torch.utils.data import DataLoader, TensorDataset

import safeddp
from safeddp.data.transport import slabs
from safeddp.data.transport.batches import Receiver, Sender
from safeddp.data.transport.serialize import pack
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher
from tests.data.datasets import Cached, Curriculum, Faulty, Filled, Stream, usage
from tests.helpers import failure, wait_until

pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.complex128, torch.float8_e4m3fn]


def bits(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(safeddp.to_tensor(tensor).detach().flatten())
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def described(value):
    """Return everything about a batch as plain data."""
    if isinstance(value, MetaTensor):
        return "meta", described(value.as_tensor()), described(vars(value))
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return "nested", described(value.unbind())
        if value.layout != torch.strided:
            return value.layout, described(value.to_dense())
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, bits(value)
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, value.flags.f_contiguous, value.flags.writeable, content
    if isinstance(value, dict):
        # A transform records its own address, which in a worker that was not forked is another each time.
        varies = {"id"} if multiprocessing.get_start_method() != "fork" else set()
        return type(value), {key: described(each) for key, each in value.items() if key not in varies}
    if isinstance(value, (list, tuple)):
        return type(value), [described(each) for each in value]
    return type(value), repr(value)


def assert_as_stock(make_loader):
    torch.manual_seed(0)
    stock = [described(batch) for batch in make_loader()]
    with protections.restoring():
        safeddp.setup_sharing()
        torch.manual_seed(0)
        batches = list(make_loader())
    assert [described(batch) for batch in batches] == stock != []
    return batches


def identity(samples):
    return samples


def sent(batch):
    receiver = Receiver()
    return pickle.loads(pickle.dumps(Sender(id(receiver), 0, 2).collate(identity, batch)))


@st.composite
def views(draw):
    """Several views of one storage, of any dtype, size, order and step."""
    dtype, side = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([0, 1, 5, 40, 200, 400]))
    raw = torch.randint(2 if dtype is torch.bool else 256, (side * side * dtype.itemsize,), dtype=torch.uint8)
    base = raw.view(dtype).reshape(side, side) if side else torch.empty(0, 0, dtype=dtype)
    cut = st.builds(slice, st.integers(0, side), st.none() | st.integers(0, side), st.integers(1, 3))
    turn = st.sampled_from([identity, torch.t, lambda x: x.expand(2, -1, -1), MetaTensor])
    return [draw(turn)(base[draw(cut), draw(cut)]) for _ in range(draw(st.integers(1, 4)))]


@given(st.lists(views(), max_size=12))
def test_any_views_arrive_with_their_bits(batch):
    def summary(nest):
        return [[(type(each), each.dtype, each.shape, bits(each)) for each in group] for group in nest]

    same = summary(sent(batch)) == summary(batch)  # not in the assertion, whose diff of megabytes takes minutes
    assert same


class Tagged(torch.Tensor):
    pass


def oddities(size):
    dense = torch.arange(size * 4.0).reshape(1, 4, size // 2, 2)
    readonly = np.arange(size)
    readonly.flags.writeable = False
    return {
        "dtypes": [torch.arange(size).to(dtype) for dtype in DTYPES],
        "channels last": dense.contiguous(memory_format=torch.channels_last),
        "empty": (torch.empty(0, 3), np.empty((0, 2)), MetaTensor(torch.empty(0))),
        "scalar": (torch.tensor(1.5), np.float16(2), np.array(3)),
        "sparse": (dense[0, 0].to_sparse(), dense[0, 1].to_sparse_csr()),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(size)]),
        "grad": (dense.clone().requires_grad_(), torch.nn.Parameter(dense.clone())),
        "subclass": dense.clone().as_subclass(Tagged),
        "arrays": [
            np.asfortranarray(dense.numpy()),
            np.arange(size * 2)[::-2],
            np.arange(size, dtype=">i4"),
            np.zeros(size, [("a", "f4"), ("b", "U2")]),
            np.arange(size).astype("datetime64[s]"),
            np.array([None, "a"] * 2000, dtype=object),
            readonly,
        ],
    }


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
def test_every_dtype_and_layout_equals_stock():
    samples = [oddities(4), oddities(40_000)]
    assert_as_stock(lambda: DataLoader(samples, batch_size=None, collate_fn=identity, num_workers=1))


@pytest.mark.parametrize("size", [8, 20_000, 200_000])
def test_aliases_stay_aliases_and_batches_are_writable(size):
    base = torch.zeros(size)
    whole, again, part = sent([base, base, base[2:]])
    part += 1
    assert again is whole
    assert (whole[:3].tolist(), base.sum()) == ([0, 0, 1], 0)


def test_a_view_of_a_whole_dataset_costs_only_its_own_bytes():
    data = torch.rand(100, 100, 100)
    assert [block.size for block in pack([data[7], data[7, 3], data[50]])[1]] == [40_000] * 2
    assert [block.size for block in pack(data[:, 5:15, :10])[1]] == [40_000]
    assert_as_stock(lambda: DataLoader(TensorDataset(data[:5]), batch_size=None, num_workers=1))


def pipeline(scans, size):
    keys = ["image", "label"]
    steps = [T.LoadImaged(keys, ensure_channel_first=True), T.Spacingd(keys, (1.3, 1.1, 2.5))]
    steps += [T.RandSpatialCropd(keys, size), T.RandFlipd(keys, 0.5)]
    return CacheDataset(scans, T.Compose(steps), progress=False)


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MonaiLoader, {}),
        (MonaiLoader, {"collate_fn": pad_list_data_collate}),
        (MonaiLoader, {"batch_size": None, "collate_fn": None}),
        (ThreadDataLoader, {}),
        (DataLoader, {}),
    ],
)
def test_monais_batches_equal_stock_with_all_metadata(scans, kind, options, size):
    dataset = pipeline(scans, size)
    batches = assert_as_stock(lambda: kind(dataset, **{"batch_size": 2, "num_workers": 2, **options}))
    if kind is MonaiLoader and not options:
        with protections.restoring():
            safeddp.setup_sharing()
            assert dataset.transform.inverse(decollate_batch(batches[0])[0])["image"].shape == (1, 40, 40, 40)


def invert(flipped, transform):
    return failure(transform.inverse, flipped.clone()), failure(T.Rotate90().inverse, flipped.clone())


def test_as_under_mp_spawn_a_rank_inverts_what_a_copy_of_its_transform_did(two_ranks):
    transform = T.Flip(0)
    flipped = transform(MetaTensor(torch.ones(1, 2, 2)))
    assert "!=" in invert(flipped, T.Flip(0))[0]
    for own, other in two_ranks(invert, flipped, transform):
        assert own == "no error"
        assert "most recently applied invertible transform Flip" in other


def test_iterable_datasets_and_mixed_dtypes_equal_stock():
    assert_as_stock(lambda: DataLoader(Stream(), 2, num_workers=2))
    assert_as_stock(lambda: DataLoader([torch.ones(40_000), torch.ones(40_000).double() / 3], 2, num_workers=1))


def test_thread_workers_are_left_alone(protected):
    loader = ThreadDataLoader(Filled(4, 50_000), num_workers=2, use_thread_workers=True, batch_size=2)
    assert [batch[:, 0].tolist() for batch in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_with_few_descriptors(method, monkeypatch):
    monkeypatch.setenv("SAFEDDP_DISABLE", "descriptor_limit")
    dataset, limits = Cached(), resource.getrlimit(resource.RLIMIT_NOFILE)
    options = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with protections.restoring():
            safeddp.setup_sharing()
            loader = DataLoader(dataset, 10, worker_init_fn=dataset.open, **options)
            next(iter(loader))  # an early break
            batches = list(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.cat([batch["mask"][:, -1] for batch in batches]).tolist() == list(range(200))
    assert batches[-1]["image"][-1].tolist() == [199 + 1199] * 5
    assert (dataset.shared.sum(), dataset.items[199]["image"][0]) == (200, 199)


def levels_seen():
    dataset, seen = Curriculum(), []
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    for epoch in range(3):
        for tensor in dataset.tensors[:3]:
            tensor.fill_(epoch)
        dataset.tensors[3].numpy()[:] = epoch  # which torch's version counter misses
        if epoch == 1:
            dataset.tensors[1].share_memory_()  # which moves its memory
        for step, levels in enumerate(loader):
            seen += [levels] * (step in (0, 7))
            if step == 2:
                dataset.tensors[0] += 10
                time.sleep(0.01)
    return seen


def test_updates_of_a_datasets_tensors_reach_spawned_persistent_workers_as_in_stock():
    stock = levels_seen()
    assert stock[-2:] == [[2, 2, 2, 2], [12, 2, 2, 2]]
    with protections.restoring():
        safeddp.setup_sharing()
        assert levels_seen() == stock


def test_a_named_strategy_reaches_spawned_workers(protected):
    dataset = Cached()
    dataset.shared = np.zeros(200)  # so that nothing starts torch's shared-memory manager
    safeddp.setup_sharing("file_system")
    try:
        batch = next(iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")))
    finally:
        safeddp.setup_sharing("file_descriptor")
    assert batch["strategy"] == ["file_system"]


def test_tensors_shared_on_purpose_stay_shared(protected):
    shared = torch.zeros(3).share_memory_()
    for batch in DataLoader([shared[:2], MetaTensor(shared[2:])], batch_size=None, num_workers=1):
        batch += 1
    assert shared.tolist() == [1, 1, 1]
    queue, tensor = torch.multiprocessing.SimpleQueue(), next(iter(DataLoader(Filled(1, 50_000), num_workers=1)))
    queue.put(tensor)
    queue.get().add_(2)
    assert tensor.mean() == 2


def mapped_slabs():
    with open("/proc/self/maps") as maps:
        return {line for line in maps if "memfd:safeddp" in line or "/dev/shm/" in line}


def test_kept_batches_are_never_overwritten_and_stop_costing_mappings(protected, monkeypatch):
    gc.collect()
    monkeypatch.setattr(slabs, "MAX_LENT", 20)
    monkeypatch.setattr(slabs, "_lent", set())  # less any batch that an earlier test still holds
    before, earlier, kept = usage(), mapped_slabs(), {}
    for index, batch in enumerate(DataLoader(Filled(300, 40_000), num_workers=2)):
        if index % 3 == 0:
            kept[index] = batch.numpy()[0, 1:] if index % 2 else batch
    assert all((batch == index).all() for index, batch in kept.items())
    wait_until(lambda: usage()[0] == before[0], limit=10)
    assert len(mapped_slabs() - earlier) == 20
    kept.clear()
    del batch
    assert mapped_slabs() - earlier == set()


def through_a_queue(batch):
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(batch)
    queue.get()


@pytest.mark.parametrize("size", [10_000, 40_000])
@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, through_a_queue])
def test_a_numpy_view_outlives_the_sharing_of_its_batch(protected, size, share):
    views = []
    for batch in DataLoader(Filled(20, size), num_workers=1):
        views.append(batch.numpy())
        share(batch)
    assert [(view.min(), view.max()) for view in views] == [(index, index) for index in range(20)]


def test_slabs_are_reused(protected):
    addresses = {batch.data_ptr() for batch in DataLoader(Filled(100, 40_000), num_workers=1)}
    assert len(addresses) <= 8


class WithPrevious:
    """A collate function that keeps its last batch, as mixup may."""

    previous = None

    def __call__(self, samples):
        current = torch.utils.data.default_collate(samples)
        previous, self.previous = self.previous, current
        return current, previous


def test_a_batch_that_the_worker_keeps_is_not_overwritten():
    assert_as_stock(lambda: DataLoader(Filled(30, 40_000), num_workers=1, collate_fn=WithPrevious()))


def test_a_batch_that_a_forked_child_reads_is_not_overwritten(protected):
    iterator = iter(DataLoader(Filled(30, 40_000), num_workers=1))
    batch, (read, write) = next(iterator).numpy(), os.pipe()
    if (pid := os.fork()) == 0:
        os.read(read, 1)
        os._exit(int(batch.max()))
    del batch
    for _ in iterator:
        pass
    os.write(write, b"go")
    assert os.waitpid(pid, 0)[1] == 0
    os.close(read), os.close(write)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unpicklable", r"A batch cannot be pickled.*_thread.lock"),
        ("killed", "looks like the out-of-memory killer"),
        ("raises", "bad scan"),
    ],
)
def test_a_fault_in_a_worker_reaches_the_loop_with_its_cause(protected, kind, fault, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        list(kind(Faulty(fault), num_workers=1, collate_fn=identity, timeout=30))


def test_a_worker_killed_under_a_thread_is_explained_too(protected):
    errors = []

    def loop():
        with pytest.raises(RuntimeError) as caught:
            list(DataLoader(Faulty("killed"), num_workers=1, timeout=30))
        errors.append(str(caught.value))

    with Patcher() as patch:
        patch.replace(torch.utils.data._utils.signal_handling, "_error_if_any_worker_fails", lambda: None)
        thread = threading.Thread(target=loop)
        thread.start()
        thread.join(40)
    assert "with status -9. It was killed by SIGKILL" in errors[0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_stock_hangs_on_an_unpicklable_batch_and_loses_a_threads_error():
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Faulty("unpicklable"), num_workers=1, collate_fn=identity, timeout=1))
    assert len(list(ThreadDataLoader(Faulty("raises")))) == 3


def limit_memory(worker_id):
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))


def test_memory_that_runs_out_is_named(protected):
    samples = [torch.ones(1).expand(2**26)] * 3
    with pytest.raises(safeddp.SafeDDPError, match="cannot send 768 MiB of a batch: memory ran out"):
        list(DataLoader(samples, 3, num_workers=1, worker_init_fn=limit_memory, timeout=30))
