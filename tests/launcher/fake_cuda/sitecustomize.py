"""A recording stand-in for two GPUs and NCCL. Python runs it first wherever this folder is on the path."""

import os
import threading
import types

import torch
import torch.distributed as dist

events = []
backend_asked = [None]
real_init = dist.init_process_group


def set_device(device):
    index = device if isinstance(device, int) else device.index
    main = threading.get_ident() == threading.main_thread().ident
    events.append(f"set_device({index}) in {'the main' if main else 'another'} thread")


def init_process_group(
    backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, store=None, device_id=None, **_
):
    events.append(f"init_process_group({backend}, device_id={device_id})")
    backend_asked[0] = backend
    real_init("gloo", init_method, timeout, world_size, rank, store)


def restore(storage, location):
    if location.startswith("cuda"):
        events.append(f"load on {location}")
        return storage


def visible():
    return (os.environ.get("CUDA_VISIBLE_DEVICES") or "GPU-a,GPU-b").split(",")


torch.cuda.device_count = lambda: len(visible())
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=visible()[device.index])
torch.cuda.set_device = set_device
torch.serialization.register_package(0, lambda storage: None, restore)
dist.init_process_group = init_process_group
dist.get_backend = lambda group=None: backend_asked[0]
