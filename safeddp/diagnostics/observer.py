"""The one observer of a rank's passes, forwards, backwards and optimizer steps, which tells every check of them."""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from safeddp.data.loaders.samplers import EvalSampler
from safeddp.diagnostics import probes
from safeddp.diagnostics.activity import ActivityTracker
from safeddp.diagnostics.events import Forward, Model, Optimization, Pass, Save, Share, period_of
from safeddp.distributed import ranks
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import call_site, calling_line

_RECORD = "_safeddp_optimization"
_OUTPUTS = 16  # of a forward, that are watched for a backward


def _distributed_sampler(loader: DataLoader) -> Any:
    """Return the loader's DistributedSampler, or the script's own copy of that class."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if all(hasattr(sampler, name) for name in ("dataset", "num_replicas", "total_size", "epoch")):
            return sampler
    return None


class Observer(ActivityTracker):
    """`sources.py` calls it, through `safely`."""

    def __init__(self, after_event: Callable[[], None]) -> None:
        """`after_event` runs in the script's own flow, where it may raise."""
        super().__init__()
        self.after_event = after_event
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # with parameters
        self.saves_under_way = 0

    def reset(self) -> None:
        super().reset()
        self.backwards_running = self.batches = 0
        self.has_evaluated = False  # eval() was called since the last backward
        self.latest_share: Share = None  # of the pass that last gave a batch
        self.latest_forward: Forward | None = None
        self.latest_model: Model | None = None  # the shared one that a backward last came to
        self.optimizations: weakref.WeakSet[Optimization] = weakref.WeakSet()
        self._models: dict[int, Model] = {}  # by their DDPs' ids, the oldest first
        self._made: Counter[tuple[int, ...]] = Counter()  # DDPs, by their ranks
        self._reached: list[Forward] = []
        self.open_forward: Forward | None = None  # until it returns, or calls backward itself

    def note_eval(self) -> None:
        """A validation may use no DataLoader."""
        self.has_evaluated = True
        if self.is_in_eval_mode():
            self.set_validates(True)

    def models(self) -> list[Model]:
        """Return the DDPs that are alive, the oldest first."""
        return [each for each in list(self._models.values()) if each.ddp() is not None]

    def model_of(self, ddp: DistributedDataParallel) -> Model:
        """One that was unpickled, or made before the session, is first seen at its forward."""
        model = self._models.get(id(ddp))
        if model is None or model.ddp() is not ddp:
            model = Model(ddp)
            self._made[peers := tuple(model.peers)] += 1
            model.key = f"{zlib.crc32(repr(peers).encode())}/{self._made[peers]}"
            self._models = {**{id(each.ddp()): each for each in self.models()}, id(ddp): model}
            self.emit("model_found", model)
        return model

    def begin_forward(self, ddp: DistributedDataParallel, arguments: object) -> Forward | None:
        self.events += 1
        if not torch.is_grad_enabled():
            self.set_validates(self.validates or self.is_in_eval_mode())
            return None
        if ddp.module.training:
            self.set_validates(False)
        model, inputs = self.model_of(ddp), probes.first_tensors(arguments, 4)
        model.is_uneven |= bool(ddp._join_config.enable)
        with torch._C.DisableTorchFunctionSubclass():
            shape = inputs[0].shape if inputs and not inputs[0].is_nested else ()
        forward = Forward(model, ddp.require_backward_grad_sync, ddp.module.training, shape[0] if shape else None)
        self.latest_forward = self.open_forward = forward
        self.emit("forward_begins", forward, inputs)
        return forward

    def end_forward(self, forward: Forward, output: object) -> None:
        @runs_eagerly(callees_too=True)
        def note(_: object) -> None:
            if self.backwards_running:  # and not autograd.grad, which all-reduces nothing
                self._reached.append(forward)
                all_reduces = forward.is_synced and forward.model.is_shared
                if all_reduces and self.follows_waits and self._backward_thread is None:
                    self._backward_thread = threading.get_ident()
                    torch.autograd.Variable._execution_engine.queue_callback(self._await_gradients)

        for tensor in probes.first_tensors(output, _OUTPUTS, within_objects=True) if forward.awaits_backward else ():
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(note)

    @runs_eagerly(callees_too=True)
    def _await_gradients(self) -> None:
        """It is queued before DDP's own callback, which waits for the other ranks' gradients."""
        self._backward_thread = threading.get_ident()
        self.safely(self.begin, "ranks")

    @runs_eagerly(callees_too=True)
    def leave_backward(self) -> None:
        self.backwards_running, self._backward_thread, self.waits = 0, None, 0
        if self.activity == "ranks":
            self.end()

    def begin_backward(self, losses: object) -> None:
        self._note_backward()
        self.has_evaluated = False
        # As in Lightning's manual optimization. It counts once, since ranks may differ in how often they do that.
        self._reached, self.open_forward = list(filter(None, [self.open_forward])), None
        for forward in self._reached:
            forward.awaits_backward = False
        self.emit("backward_begins", probes.first_tensors(losses, 1))

    def end_backward(self) -> None:
        # Each model once, and by a synchronized forward if it has had several.
        reached = {each.model: each for each in sorted(self._reached, key=lambda each: each.is_synced)}
        for model, forward in reached.items():
            model.backwards += 1
            model.synced_backwards += forward.is_synced
            self._trained = model if forward.is_training else None
            self.latest_model = model if model.is_shared else self.latest_model
        self.emit("backward_ended", list(reached.values()))

    def _optimization_of(self, optimizer: Optimizer) -> Optimization:
        record = vars(optimizer).get(_RECORD)
        if not isinstance(record, Optimization) or record not in self.optimizations:
            known = self.optimizations

            def on_release(gone: Optimization) -> None:
                if known is self.optimizations:
                    self.safely(self.emit, "optimizer_released", gone)

            record = vars(optimizer)[_RECORD] = Optimization(on_release)
            known.add(record)
        return record

    def _find_model(self, record: Optimization, optimizer: Optimizer) -> None:
        record.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        ids = set(map(id, record.parameters))
        owners = (each for each in reversed(self.models()) if any(id(own) in ids for _, own in each.named_parameters()))
        owner, beside = next(owners, None), self.latest_model
        record.model = owner or (beside if beside is not None and beside.ddp() is not None else None)
        record.is_beside = owner is None

    def note_step(self, optimizer: Optimizer) -> None:
        record = self._optimization_of(optimizer)
        layout = sum(len(group["params"]) for group in optimizer.param_groups), self._made.total()
        has_gone = record.model is not None and record.model.ddp() is None
        if layout != record.layout or has_gone or (record.model is None and self.latest_model is not None):
            self._find_model(record, optimizer)
            record.layout = layout
            self.latest_model = self.latest_model if self.latest_model and self.latest_model.ddp() else None
        clock = record.model.synced_backwards if record.model else 0
        record.steps, record.clock, record.idle = record.steps + 1, clock, (record.idle + 1) * (clock == record.clock)
        period = period_of(clock + record.idle)
        record.period, record.is_due = period, period != record.period
        if record.is_due:
            record.line = calling_line()
        first = record.canary[0] if record.canary else None
        if record.is_due or (first is not None and not first.requires_grad):
            first = probes.canary(record.parameters)
        record.canary = None if first is None else (first, probes.snapshot(first))
        self.emit("stepped", record, optimizer)

    def begin_scaled_step(self, scaler: Any, optimizer: object) -> tuple[Optimization, int] | None:
        if not isinstance(optimizer, Optimizer):
            return None
        record = self._optimization_of(optimizer)
        record.scaler = scaler
        return record, record.steps

    def end_scaled_step(self, record: Optimization, steps_before: int) -> None:
        if record.steps == steps_before:
            record.steps, record.skipped = record.steps + 1, record.skipped + 1
            self.emit("step_skipped", record)

    def new_pass(self, loader: DataLoader) -> Pass:
        sampler = _distributed_sampler(loader)
        is_of_all_ranks = sampler is not None and sampler.num_replicas == ranks.world()[1] > 1
        share: Share = "evaluation" if isinstance(sampler, EvalSampler) else "training" if is_of_all_ranks else None
        started = Pass(
            loader.dataset, sampler, share, (line := calling_line()), call_site(), self.new_stats(loader, line)
        )
        started.stats.is_of_eval_loader = share == "evaluation"
        return started

    def note_batch(self, started: Pass, batch: object) -> None:
        started.batches += 1
        self.batches, self.events = self.batches + 1, self.events + 1
        self.latest_share = started.share
        self.emit("batch_taken", started, batch)

    @contextmanager
    def saving(self, save: Save) -> Iterator[None]:
        """No finding is told inside the block, since under `strict` that would lose the file."""
        self.saves_under_way += 1
        try:
            with self.doing("saving"):
                if self.saves_under_way == 1:
                    self.safely(self.emit, "save_begins", save)
                yield
        finally:
            self.saves_under_way -= 1
        self.after_event()
