"""Setting one rank up: its device first, then the protections, then the group."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from safeddp import patches, ranks
from safeddp.data.failures import quick_loader_shutdown
from safeddp.data.passes import set_epoch_reminder
from safeddp.data.seeding import seeds_differ_between_ranks
from safeddp.data.sharing import setup_sharing
from safeddp.launcher import devices
from safeddp.launcher.group import Group
from safeddp.model.batchnorm import torch_converts_safely


@contextmanager
def session(group: Group) -> Iterator[ranks.Context]:
    """Make this process the rank that `group` describes. A group that is up already is adopted, and left up."""
    place = group.place
    context = ranks.Context(place.rank, place.local_rank, place.world_size, devices.bind(place.local_rank))
    adopted, excepthook = dist.is_initialized(), sys.excepthook
    ranks.assign(context)
    try:
        with patches.restoring():
            patches.apply("process_group", group.absorbing_script_calls)
            patches.apply("own_gpu", devices.only_own_gpu)
            patches.apply("collective_gpu", devices.collectives_on_own_gpu)
            patches.apply("thread_gpu", devices.threads_on_own_gpu)
            patches.apply("load_location", devices.loads_on_own_device)
            patches.apply("sync_batchnorm", torch_converts_safely)
            patches.apply("loader_shutdown", quick_loader_shutdown)
            patches.apply("loader_seeds", seeds_differ_between_ranks)
            patches.apply("set_epoch_warning", set_epoch_reminder)
            setup_sharing()
            if not adopted:
                group.open()
            yield context
    finally:
        if not adopted:
            group.close()
            sys.excepthook = excepthook  # init_process_group wraps it
        ranks.assign(None)
