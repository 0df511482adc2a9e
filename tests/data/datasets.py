"""Datasets for the loader tests that need no MONAI, so that spawned workers start quickly."""

import os
import signal
import threading
import time

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def usage():
    with open("/proc/self/maps") as maps:
        return psutil.Process().num_fds(), sum("memfd:safeddp" in line or "/dev/shm/" in line for line in maps)


class Filled(Dataset):
    """Sample `i` is full of `i`."""

    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), float(index))


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return (
            {"x": torch.full((50_000,), index), "name": str(index)} for index in range(info.id, 7, info.num_workers)
        )


class Cached(Dataset):
    """Holds more tensors than there are descriptors, and one that is shared on purpose."""

    offset = 0

    def __init__(self):
        self.items = [{"image": torch.full((5,), index), "mask": np.full(20_000, index, "u1")} for index in range(200)]
        self.many = [torch.tensor([index]) for index in range(1500)]
        self.shared = torch.zeros(200).share_memory_()

    def __len__(self):
        return len(self.items)

    def open(self, worker_id):
        self.offset = 1000

    def __getitem__(self, index):
        self.shared[index] = 1
        item = self.items[index]
        item["image"] += self.many[index + self.offset]  # must stay in this worker
        return {**item, "strategy": torch.multiprocessing.get_sharing_strategy()}


class Faulty(Filled):
    def __init__(self, fault):
        super().__init__(6, 1)
        self.fault = fault

    def __getitem__(self, index):
        if index == 3:
            if self.fault == "unpicklable":
                return threading.Lock()
            if self.fault == "killed":
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "raises":
                raise ValueError("bad scan")
        return super().__getitem__(index)


class Curriculum(Dataset):
    """Each sample shows the dataset's tensors as its worker sees them, and writes to a neighbouring one."""

    def __init__(self):
        self.tensors = [torch.zeros(1), torch.zeros(400_000), torch.zeros(300, 300)[:, 7], torch.zeros(1)]
        self.scratch = torch.zeros(1)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.scratch += 1
        return [int(each[-1]) for each in self.tensors]
