"""`SafeDDPStrategy`, for Lightning's Trainer. Importing this module also registers it under the name "safeddp"."""

import sys

from safeddp.errors import NeedsLinux

if sys.platform == "win32":  # before the imports that would fail there
    raise NeedsLinux("safeddp.lightning")

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from safeddp.compat.lightning import DDPStrategy, StrategyRegistry, reset_seed
from safeddp.data.loaders.samplers import RankSampler, TrainSampler
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.launcher import api
from safeddp.launcher.cluster import endpoints, environments, tasks
from safeddp.launcher.launcher import open_session
from safeddp.model.batchnorm import convert_sync_batchnorm
from safeddp.model.plain import with_plain_inputs
from safeddp.model.prepared import Distributed
from safeddp.patching import registry
from safeddp.patching.patcher import Function, Patcher
from safeddp.session import placement
from safeddp.session.endpoints import Endpoint, endpoint_from_env
from safeddp.session.options import Options, Timeouts
from safeddp.session.platform import Platform
from safeddp.session.session import Session
from safeddp.system.network import LOOPBACK
from safeddp.utils import timing
from safeddp.utils.messages import warn


class SafeDDPStrategy(DDPStrategy):
    """Lightning's DDP with safeddp's protections, and validation and testing that count each case once.

    Args:
        sync_batchnorm: Synchronize batch norm, on CPU too.
        timeout: Seconds that a collective may wait.
        warn_after: Seconds after which a notice says which rank is late.
        disable: Names of protections to switch off.
        join_timeout: Seconds for all ranks to arrive. By default `timeout`, since each runs the whole script first.
        lost_after: Seconds for which a node may be unreachable.
        strict: End the job at the first finding of a check, such as weights that differ between ranks.
        profile: Print where each rank's time went when the job ends.
        label_output: Begin each printed line with its rank.
        show_ranks: Only these ranks' prints, progress bars and log records are shown. Warnings and errors always are.
        kwargs: Those of `DDPStrategy`, and so of `DistributedDataParallel`.

    Example:
        trainer = Trainer(devices=4, strategy=SafeDDPStrategy())
        trainer.fit(module, datamodule)
    """

    strategy_name = "safeddp"

    def __init__(
        self,
        *,
        sync_batchnorm: bool = True,
        timeout: float | timedelta = timing.TIMEOUT,
        warn_after: float = timing.WARN_AFTER,
        disable: Iterable[str] = (),
        join_timeout: float | timedelta | None = None,
        lost_after: float | timedelta = timing.LOST_AFTER,
        strict: bool = False,
        profile: bool = False,
        label_output: bool = False,
        show_ranks: int | Iterable[int] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = Options.of(
            disable=disable,
            strict=strict,
            profile=profile,
            label_output=label_output,
            show_ranks=show_ranks,
            timeout=timeout,
            warn_after=warn_after,
            join_timeout=timeout if join_timeout is None else join_timeout,
            lost_after=lost_after,
        )
        self._sync_batchnorm, self._timeouts = sync_batchnorm, self._options.timeouts
        self._backend_given = kwargs.get("process_group_backend")
        defaults = Timeouts(join_timeout=self._timeouts.timeout if join_timeout is None else timedelta())
        self._given = [name for name, value in vars(self._timeouts).items() if value != getattr(defaults, name)]
        super().__init__(timeout=self._timeouts.timeout, **kwargs)

    def setup_environment(self) -> None:
        super().setup_environment()
        module: Any = self.lightning_module
        if module is not None and self.num_processes > 1:  # or else every rank may run prepare_data
            _refuse_collectives_in_prepare_data(module.trainer)

    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")  # about padding
        if ranks.session() is None:  # not under launch, nor a second fit or test
            place = placement.Placement(self.global_rank, self.world_size, self.local_rank, self.num_processes)
            launcher = api.default_launcher()
            platform, options = launcher.platform, launcher.completed(self._options, self._process_group_backend)
            plan = tasks.TaskPlan(
                [place], place.local_size, None if dist.is_initialized() else self._endpoint(platform)
            )
            open_session(plan, options, self.root_device)
        elif (ignored := self._ignored_options()) and self.global_rank == 0:
            warn(
                f"SafeDDPStrategy's {', '.join(ignored)} cannot take effect, because launch, init or an earlier "
                "Trainer has set this rank up already. Pass the same there."
            )
        if isinstance(session := ranks.session(), Session):
            session.switch_on(self._options)

    def _ignored_options(self) -> list[str]:
        running = session.group.timeouts if isinstance(session := ranks.session(), Session) else None
        ignored = [name for name in self._given if getattr(self._timeouts, name) != getattr(running, name, None)]
        if self._options.disabled - registry.disabled():
            ignored.append("disable")
        if self._backend_given and dist.is_initialized() and self._backend_given not in dist.get_backend():
            ignored.append("process_group_backend")
        return ignored

    def _endpoint(self, platform: Platform) -> Endpoint:
        cluster: Any = self.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        task = environments.task_on(platform)
        if task is not None and task.environment.job and task.place.world_size == self.world_size:
            return endpoints.endpoint_of(task, os.environ)  # Lightning gives all steps of a SLURM job one port
        endpoint = endpoint_from_env(os.environ)
        is_local = self.world_size == self.num_processes and not endpoint.served
        return replace(endpoint, hosts=(LOOPBACK,), is_local=True) if is_local else endpoint

    def model_to_device(self) -> None:
        super().model_to_device()
        module: Any = self.lightning_module
        if self._sync_batchnorm:
            convert_sync_batchnorm(module)
        # Not the module itself, whose steps need the batch's metadata for Invertd and the like.
        for network in _networks(module):
            with_plain_inputs(network)

    def _setup_model(self, model: nn.Module) -> nn.parallel.DistributedDataParallel:
        return Distributed(model, **{"device_ids": self.determine_ddp_device_ids(), **self._ddp_kwargs})

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        module: Any = self.lightning_module
        if isinstance(self.model, Distributed) and not module.automatic_optimization:
            self.model._gradients.forward_ran()  # Lightning has prepared the reducer itself

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        session = ranks.session()
        with session.checks.observer.doing("saving") if isinstance(session, Session) else contextlib.nullcontext():
            super().save_checkpoint(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # self.log weights a mean by the ranks' mean count of cases, which Lightning rounds down when shares are uneven:
        # https://github.com/Lightning-AI/pytorch-lightning/issues/21859
        if isinstance(tensor, Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        if isinstance(tensor, Tensor) and tensor.is_cpu and dist.is_initialized() and dist.get_backend(group) == "nccl":
            return super().reduce(tensor.to(self.root_device), group, reduce_op).cpu()  # such as a batch's metadata
        return super().reduce(tensor, group, reduce_op)

    def process_dataloader(self, dataloader: object) -> Any:
        module: Any = self.lightning_module
        share = getattr(dataloader, "sampler", None)
        if isinstance(share, RankSampler) and share.made_early:  # a Trainer starts its group only in fit()
            getattr(dataloader, "follow_group", share.follow_group)()
        if isinstance(share, TrainSampler) and module.trainer.training:
            share.is_held = True  # Lightning sets each epoch, and may cycle a short loader within one
        if module.trainer.evaluating or module.trainer.sanity_checking:
            batches = getattr(dataloader, "batch_sampler", None)
            for sampler in (getattr(dataloader, "sampler", None), getattr(batches, "sampler", None)):
                if isinstance(sampler, DistributedSampler):
                    _remove_padding(sampler)
        return dataloader


def _refuse_collectives_in_prepare_data(trainer: Any) -> None:
    """The node's other ranks wait for it in a barrier that has no timeout."""

    def prepare_data(original: Function, /) -> None:
        patch.close()  # first, since the hook may pickle the trainer, as for a pool of processes
        with collectives.forbidden("Lightning's prepare_data()"):
            original()

    (patch := Patcher()).wrap(trainer._data_connector, "prepare_data", prepare_data)


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _networks(child)
        elif next(child.parameters(), None) is not None and not hasattr(child, "compute"):  # nor a metric's own network
            yield child


@cache
def _unpadded(base: Any) -> type:
    def iterate(sampler: Any) -> Iterator[Any]:
        return itertools.islice(base.__iter__(sampler), len(sampler))  # a repeated case always comes last

    def length(sampler: Any) -> int:
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))

    return type(base.__name__, (base,), {"__iter__": iterate, "__len__": length, "pads": False})


def _remove_padding(sampler: Any) -> None:
    cases = len(sampler.dataset)
    if 0 < cases < sampler.num_replicas:
        raise SafeDDPError(
            f"This evaluation has {cases} case(s) for {sampler.num_replicas} ranks. Lightning needs a batch on every "
            "rank, and repeating cases would change the metrics. Use fewer devices, or more cases."
        )
    if sampler.total_size > cases and getattr(sampler, "pads", True):
        sampler.__class__ = _unpadded(sampler.__class__)


StrategyRegistry.register("safeddp", SafeDDPStrategy, description="DDP with safeddp's protections", override=True)
