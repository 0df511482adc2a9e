"""Giving one iterator's workers another worker_init_fn, collate_fn or dataset, without changing the user's loader."""

import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader


class LoaderView:
    """Has the given attributes, and the loader's others."""

    def __init__(self, loader: object, **attributes: Any) -> None:
        vars(self).update(attributes, _viewed=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


def has_thread_workers(loader: DataLoader) -> bool:
    """Tell whether the workers are threads, as MONAI's ThreadDataLoader can make them."""
    kind = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(kind, type) and issubclass(kind, threading.Thread)


class WorkerInit:
    """A worker_init_fn that calls `step` first, so that the loader's own can still overrule it."""

    def __init__(self, step: Callable[[], Any], loader: DataLoader) -> None:
        self._step, self._then = step, loader.worker_init_fn

    def __call__(self, worker_id: int) -> None:
        self._step()
        if self._then is not None:
            self._then(worker_id)
