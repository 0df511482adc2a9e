"""Checking that the ranks hold the same weights: when a rank samples its own, and what it notes beside them."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safeddp.checkpoint.sharding import are_sharded
from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.checks import drift
from safeddp.diagnostics.checks.names import names_outside_ddp
from safeddp.diagnostics.events import Model, Optimization, Save
from safeddp.distributed import ranks
from safeddp.model.prepared import Distributed
from safeddp.utils.messages import calling_line, some, user_line

_MOST_PARAMETERS = 1500  # evenly spaced ones of a model that has more, so that a note fits in the mailbox


@dataclass
class _OfModel:
    loads: int = 0
    last_load: str = ""
    clock: int = 0
    keys: Counter[str] = field(default_factory=Counter)  # posted at that clock, since optimizers may share parameters


@dataclass
class _OfOptimizer:
    number: int | None = None  # among those with no DDP
    rates: list[float] = field(default_factory=list)
    backwards: int = 0  # the model's count at the last step
    unsynced_steps: int = 0
    was_local: bool = False  # the last step followed only backwards under no_sync
    is_owed: bool = False  # a sample, at the next step
    batches: int = -1  # the observer's count at the last step
    is_fresh: bool = False  # the last step was on a new batch
    fresh_steps: int = 0
    is_compared: bool = False  # at the last step
    # The last sample's parameters by name, and their kinds, for when the DDP goes before the optimizer.
    ids: dict[str, int] = field(default_factory=dict)
    kinds: dict[str, list[str]] = field(default_factory=dict)
    versions: int | None = None  # of its parameters after the last step, unless that was sampled for the end already


def _versions(record: Optimization) -> int:
    parameters = record.parameters
    return sum([each._version for each in parameters[:: -(len(parameters) // 3 + 1)]])


class Replicas(Check):
    name = "replica_check"
    follows = sources.passes, sources.forwards, sources.backwards, sources.steps, sources.loads, sources.averagers

    def reset(self) -> None:
        self._optimizers: dict[int, _OfOptimizer] = {}  # by id, since a record's weak references die before it does
        self._without_ddp: Counter[int] = Counter()  # optimizers, by their parameters' names
        self._saves, self._averages = 0, False

    def model_found(self, model: Model) -> None:
        model.states[self.name] = _OfModel()

    def averager_built(self) -> None:
        self._averages = True

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None:
        own, model = self._optimizers.setdefault(id(record), _OfOptimizer()), record.model
        if ranks.world()[1] == 1 or (model is not None and not model.is_shared):
            return
        rates = (group.get("lr") for group in optimizer.param_groups)
        own.rates = [float(each) for each in rates if each is not None and getattr(each, "is_cpu", True)]
        is_on_new_share = self.observer.latest_share == "training" and own.batches != self.observer.batches
        own.is_fresh = is_on_new_share if model is None else record.idle == 0 or (record.is_beside and is_on_new_share)
        own.fresh_steps += own.is_fresh
        if model is not None:
            self._note_syncing(record, own, model)
        own.batches, own.versions, own.is_compared = self.observer.batches, None, self._is_compared(record, own)
        if own.is_compared:
            own.versions = _versions(record)
            is_due = record.is_due or own.is_owed
            own.is_owed = is_due and own.was_local  # which may be the first step of local SGD
            if is_due and not own.is_owed:
                self._sample(record, own, f"after optimizer step {record.steps}", [record.clock, record.idle])

    def _note_syncing(self, record: Optimization, own: _OfOptimizer, model: Model) -> None:
        is_local = record.idle > 0 and model.backwards > own.backwards and not record.is_beside
        model.is_local |= is_local and own.was_local
        last = self.observer.latest_forward
        own.unsynced_steps += record.idle > 0 or (last is not None and last.model is model and not last.is_synced)
        own.was_local, own.backwards = is_local, model.backwards

    def _is_compared(self, record: Optimization, own: _OfOptimizer) -> bool:
        # An optimizer outside DDP that lasts for one batch fits that batch, as in an attack or a registration.
        if record.model is None or record.is_beside:
            is_in_step = self.observer.latest_share == "training" if record.model is None else own.is_fresh
            return is_in_step and own.fresh_steps > 1
        return not (record.idle and self.observer.latest_share == "evaluation")  # as in test-time adaptation

    def _named(self, record: Optimization) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
        """Return the parameters that should be equal, and the lists of their names that a `Sample` has."""
        model, stepped, named, inside = record.model, set(map(id, record.parameters)), {}, set()
        kinds: dict[str, list[str]] = {"frozen": [], "unreduced": [], "went_around": []}
        newest_first = self.observer.models()[::-1]
        for position, other in enumerate(sorted(newest_first, key=lambda each: each is not model)):
            ddp, prefix = other.ddp(), f"{type(other.ddp().module).__name__}." * (position > 0)
            is_alike = model is not None and other.peers == model.peers and not other.is_uneven
            reduced = other.reduced_parameters()
            for name, each in other.named_parameters():
                is_frozen = other is model and not record.is_beside and not each.requires_grad
                is_wanted = (id(each) in stepped or is_frozen) and id(each) not in inside
                inside.add(id(each))
                if is_alike and is_wanted and name not in ddp.parameters_to_ignore and prefix + name not in named:
                    named[prefix + name] = each
                    if reduced.get(name) != id(each):
                        kinds["frozen" if is_frozen else "unreduced"].append(prefix + name)
                    if isinstance(ddp, Distributed) and name in ddp._went_around:
                        kinds["went_around"].append(prefix + name)
        outside = [each for each in record.parameters if id(each) not in inside and each.requires_grad]
        if model is None or record.is_beside:
            outside = [each for each in outside if isinstance(each, nn.Parameter)]
        if outside and not are_sharded(outside):
            names = names_outside_ddp(outside, self.observer)
            named.update({names[id(each)]: each for each in outside})
            kinds["unreduced"] += names.values()
        readable = [(name, each) for name, each in named.items() if probes.is_readable(each) and each.numel()]
        named = dict(readable[:: len(readable) // _MOST_PARAMETERS + 1])
        return named, {kind: [name for name in names if name in named] for kind, names in kinds.items()}

    def _key(self, record: Optimization, own: _OfOptimizer, names: list[str], when: object) -> object:
        mark, model = zlib.crc32(repr(names).encode()), record.model
        if model is None:
            if own.number is None:
                self._without_ddp[mark] += 1
                own.number = self._without_ddp[mark]
            return [mark, own.number, when]
        state, key = model.states[self.name], repr([model.key, mark, when])
        if state.clock != model.synced_backwards or len(state.keys) > 64:
            state.clock, state.keys = model.synced_backwards, Counter()
        state.keys[key] += 1
        return [key, state.keys[key]]

    def _sample(
        self, record: Optimization, own: _OfOptimizer, moment: str, when: object, is_last: bool = False
    ) -> None:
        model = record.model
        state = model.states[self.name] if model else _OfModel()
        if self._averages or (model is not None and (model.is_local or model.is_uneven)):
            return
        if model is None or model.ddp() is not None:
            named, own.kinds = self._named(record)
            own.ids = {name: id(each) for name, each in named.items()}
        else:
            alive = {id(each): each for each in record.parameters}
            named = {name: alive[each] for name, each in own.ids.items() if each in alive}
        trained = sorted(named.keys() - own.kinds.get("frozen", ()))
        if not trained:
            return
        key, tensors = self._key(record, own, trained, when), list(map(probes.sample, named.values()))
        is_scaled = record.scaler is not None and record.scaler.is_enabled()
        scale = [record.scaler.scale(torch.ones(1, device=tensors[0].device))] if is_scaled else []
        canary = [record.canary[1], probes.snapshot(record.canary[0])] if is_last and record.canary else []
        is_double = all(each.dtype is torch.float64 for each in tensors)
        epsilon = torch.finfo(torch.float64 if is_double else torch.float32).eps
        steps, line = record.steps - record.skipped, record.line or calling_line()
        measured = {
            "lr": f"lr {some([f'{rate:.6g}' for rate in own.rates], 4)}",
            "steps": f"{steps} steps",
            "loads": f"{state.loads} load(s) since DDP was made{state.last_load}",
        }
        sample = drift.Sample(moment, {}, epsilon, steps, line, measured, state.loads, own.unsynced_steps, **own.kinds)
        sample = sample._replace(without_gradient=model.without_gradient()[:20] if model else [])
        names, peers, has_canary = list(named), model.peers if model else None, bool(canary)

        def post(values: list[np.ndarray]) -> None:
            # The script may have put other weights in since the last step, as to test an EMA on one rank.
            if not has_canary or np.array_equal(values[-1], values[-2], equal_nan=True):
                signatures = dict(zip(names, map(drift.signature, values), strict=False))
                if is_scaled:
                    measured["scale"] = f"loss scale {values[len(names)][0]}"
                self.post(key, sample._replace(signatures=signatures), peers)

        self.runner.read_later(self, [*tensors, *scale, *canary], post)

    def _sample_last(self, record: Optimization) -> None:
        own = self._optimizers.get(id(record))
        if own is not None and own.versions is not None:
            is_unchanged, own.versions = own.versions == _versions(record), None
            if is_unchanged:
                when = ["last", record.model.synced_backwards if record.model else 0, record.idle]
                self._sample(record, own, f"after the last optimizer step, {record.steps}", when, is_last=True)

    def optimizer_released(self, record: Optimization) -> None:
        self._sample_last(record)
        self._optimizers.pop(id(record), None)

    def job_ends(self) -> None:
        for record in self._records():
            self._sample_last(record)

    def _records(self) -> list[Optimization]:
        """Return them in the order of their first steps, which is the same on all ranks."""
        alive = {id(each): each for each in self.observer.optimizations}
        return [alive[key] for key in list(self._optimizers) if key in alive]

    def load_begins(self, module: nn.Module) -> None:
        if ranks.world()[1] == 1 or (first := next(module.parameters(), None)) is None:
            return
        loaded = set(map(id, module.parameters()))
        for record in self._records():
            if not loaded.isdisjoint(map(id, record.parameters)):
                self._sample_last(record)  # since one rank may now load the best weights, for a final test
        for model in self.observer.models():
            if any(each is first for _, each in model.named_parameters()):
                state = model.states[self.name]
                state.loads, state.last_load = state.loads + 1, f", the last at {user_line()}"

    def save_begins(self, save: Save) -> None:
        if save.kind != "collective" or ranks.world()[1] == 1:
            return
        self._saves += 1
        records = [(each, self._optimizers[id(each)]) for each in self._records()]
        trained = {record.model for record, _ in records if not record.is_beside}
        records = [(record, own) for record, own in records if own.is_compared]
        for model in self.observer.models():
            if model.is_shared and model not in trained:
                parameters = [each for _, each in model.named_parameters() if each.requires_grad]
                records.append((Optimization(parameters=parameters, model=model), _OfOptimizer()))
        for record, own in records:
            moment = f"at the save of {save.file}, after optimizer step {record.steps}"
            self._sample(record, own, moment, ["save", self._saves])

    def compare(self, values: dict[int, Any]) -> None:
        samples = {rank: drift.Sample(*each) for rank, each in values.items()}
        if text := drift.explain(samples):
            self.report(text, samples[min(samples)].line, is_error=drift.went_around(samples))
