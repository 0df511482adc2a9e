"""Making every DataLoader's workers send a batch through a few reused memfds.

torch shares each tensor by itself, and so runs out of descriptors (https://github.com/pytorch/pytorch/issues/973) or
of /dev/shm (https://github.com/pytorch/pytorch/issues/5040).
"""

import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing import util
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.data.transport.batches import Receiver, Sender
from safeddp.data.transport.dataset import DatasetTransfer, TransferPart
from safeddp.data.workers.hooks import LoaderView, WorkerInit, has_thread_workers
from safeddp.patching import protections
from safeddp.patching.patcher import Function, Patcher
from safeddp.system import memfd
from safeddp.system.folders import folder_for_sockets


class _Collate:
    """Takes the place of a loader's collate_fn, in its workers."""

    def __init__(self, collate_fn: Callable[[Any], Any], receiver: int, prefetch: int) -> None:
        self._collate_fn, self._receiver, self._prefetch = collate_fn, receiver, prefetch
        self._sender: Sender | None = None

    def __call__(self, samples: object) -> Any:
        if self._sender is None:
            info: Any = get_worker_info()
            self._sender = Sender(self._receiver, info.id, self._prefetch)
            _collate_into(self._sender)
        return self._sender.collate(self._collate_fn, samples)


def _collate_into(sender: Sender) -> None:
    """Have torch's collate, and the many copies of it, ask `sender` for memory. This lasts for the worker's life."""

    def new_shared(self: Any, size: int, *, device: Any = None) -> Any:
        if torch.device(device or "cpu").type == "cpu":
            storage = sender.new_storage(size * self.dtype.itemsize)
            return torch.TypedStorage(wrap_storage=storage, dtype=self.dtype, _internal=True)
        return original(self, size, device=device)

    original = torch.TypedStorage._new_shared
    torch.TypedStorage._new_shared = new_shared  # type: ignore[method-assign]


def _start_workers(original: Function, iterator: Any, /, loader: Any) -> None:
    context = loader.multiprocessing_context or torch.multiprocessing
    if has_thread_workers(loader):  # they pickle nothing
        original(iterator, loader)
        return
    receiver = iterator._safeddp_receiver = Receiver()
    strategy = torch.multiprocessing.get_sharing_strategy()  # which a spawned worker does not inherit
    view = LoaderView(
        loader,
        collate_fn=_Collate(loader.collate_fn, id(receiver), loader.prefetch_factor),
        worker_init_fn=WorkerInit(partial(torch.multiprocessing.set_sharing_strategy, strategy), loader),
    )
    if context.get_start_method() == "fork" or isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        original(iterator, view)
        return
    transfer = DatasetTransfer(loader.dataset, view.collate_fn, view.worker_init_fn)
    items = {
        name: TransferPart(transfer, index) for index, name in enumerate(("dataset", "collate_fn", "worker_init_fn"))
    }
    try:
        original(iterator, LoaderView(view, **items))
        iterator._safeddp_updates = transfer.updates()
    finally:
        iterator._dataset = loader.dataset
        transfer.file.close()


def _next_pass(original: Function, iterator: object, /, *args: object, **kwargs: object) -> None:
    if updates := getattr(iterator, "_safeddp_updates", None):
        updates.before_pass()
    original(iterator, *args, **kwargs)


def _next_batch(original: Function, iterator: object, /) -> Any:
    if updates := getattr(iterator, "_safeddp_updates", None):
        updates.before_batch()
    return original(iterator)


def send_through_memfds(patch: Patcher) -> None:
    if reason := memfd.why_unavailable():
        raise protections.Unavailable(reason)
    if (folder := folder_for_sockets()) != tempfile.gettempdir():
        with Patcher() as meanwhile:  # descriptors cross through a socket in multiprocessing's own folder
            meanwhile.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            tempfile.tempdir = folder
            util.get_temp_dir()
    patch.wrap(_MultiProcessingDataLoaderIter, "__init__", _start_workers)
    patch.wrap(_MultiProcessingDataLoaderIter, "_reset", _next_pass)
    patch.wrap(_MultiProcessingDataLoaderIter, "_next_data", _next_batch)
