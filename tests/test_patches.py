import functools
import inspect
import logging
import os
import resource
import signal
import sys
import types

import cloudpickle
import ignite.distributed  # noqa: F401  # so that the entries for these apply at once
import monai  # noqa: F401
import pytest
import torch
import torchmetrics

import safeddp
from safeddp.cli import run
from safeddp.data.cache.crops import regions
from safeddp.launcher.output import records
from safeddp.patching import protections, registry
from safeddp.patching.patcher import Patcher
from safeddp.utils.messages import by_rank, name_ranks
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals
UNDER_INIT = [name for name in registry.NAMES if name not in ("mp_spawn", "caller_logging")]  # those need launch


def originals():
    return [
        torch.distributed.init_process_group,
        torch.cuda.set_device,
        torch.nn.Module.to,
        torch.nn.parallel.DistributedDataParallel.__init__,
        vars(torch.nn.SyncBatchNorm)["convert_sync_batchnorm"],
        torch.serialization._get_restore_location,
        torch.utils.data.DataLoader.__iter__,
        torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__,
    ]


def use_what_is_on_demand():
    safeddp.should_stop()
    safeddp.train_loader([0])
    regions.is_on()


@pytest.mark.parametrize("name", UNDER_INIT)
def test_each_entry_applies_on_this_torch_and_can_be_switched_off(name):
    before = originals()
    with safeddp.init():
        use_what_is_on_demand()
        assert name in protections.applied()
    with safeddp.init(disable=[name]):
        use_what_is_on_demand()
        assert set(protections.applied()) == set(UNDER_INIT) - {name}
    assert protections.applied() == []
    assert originals() == before


def test_the_environment_switches_entries_off(monkeypatch):
    monkeypatch.setenv("SAFEDDP_DISABLE", "own_gpu, load_location")
    with safeddp.init():
        use_what_is_on_demand()
        assert set(UNDER_INIT) - set(protections.applied()) == {"own_gpu", "load_location"}
    monkeypatch.setenv("SAFEDDP_DISABLE", "own_gpus")
    with caught_warnings() as caught, safeddp.init(disable="sync_batchnrm"):
        assert "own_gpu" in protections.applied()
    assert [each.split(": ", 1)[1] for each in caught] == [
        "disable names 'sync_batchnrm', which is no protection, and is ignored. Did you mean 'sync_batchnorm'?",
        "SAFEDDP_DISABLE names 'own_gpus', which is no protection, and is ignored. Did you mean 'own_gpu'?",
    ]


def test_a_moved_private_name_costs_one_protection_and_one_warning(monkeypatch):
    monkeypatch.delattr(torch.serialization, "_get_restore_location")
    with caught_warnings() as caught, safeddp.init():
        use_what_is_on_demand()
        assert set(UNDER_INIT) - set(protections.applied()) == {"load_location"}
    assert len(caught) == 1
    assert "'load_location' is off" in caught[0]


def test_a_name_imported_earlier_is_patched_and_restored(monkeypatch):
    script = types.ModuleType("script")
    original = script.init_process_group = torch.distributed.init_process_group
    monkeypatch.setitem(sys.modules, "script", script)
    with safeddp.init():
        script.init_process_group("gloo", rank=0, world_size=1)
    assert script.init_process_group is original


def test_ranks_are_named_in_runs():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([5, 0, 3, 4]) == "ranks 0, 3-5"
    assert by_rank(enumerate("abb")) == "  rank 0      a\n  ranks 1-2   b"


def test_an_entry_waits_for_its_module_to_be_imported(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    with protections.restoring():
        protections.apply("own_gpu", lambda patch: patch.replace(sys.modules["late_module"], "value", 2), "late_module")
        assert "late_module" not in sys.modules
        module = __import__("late_module")
        assert module.value == 2
    del sys.modules["late_module"]
    assert (module.value, sys.meta_path) == (1, finders)


def stolen_keywords(wrapper, target):
    """Return the keywords that `target` takes and `wrapper` refuses, and those that it takes for something else."""
    ours = list(inspect.signature(wrapper).parameters.values())
    by_name = [each.name for each in ours if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    try:
        theirs = [each for each in inspect.signature(target).parameters.values() if each.name != "self"]
    except ValueError:  # a C++ method
        return by_name
    names = [each.name for each in theirs]
    keywords = [each.name for each in theirs if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    refused = [] if any(each.kind is each.VAR_KEYWORD for each in ours) else [*set(keywords) - set(by_name)]
    return refused + [name for position, name in enumerate(by_name) if names[position : position + 1] != [name]]


def test_every_wrapper_takes_its_targets_keywords_and_no_others(monkeypatch):
    found, wrap = {}, Patcher.wrap

    def checked(patch, owner, name, wrapper):
        found[owner.__name__, name, len(found)] = stolen_keywords(wrapper, getattr(owner, name))
        return wrap(patch, owner, name, wrapper)

    monkeypatch.setattr(Patcher, "wrap", checked)
    with safeddp.init():
        run.take_over_spawn()
    assert len(found) > 30
    assert {target: names for target, names in found.items() if names} == {}
    assert stolen_keywords(lambda original, which=None: 0, torch.distributed.destroy_process_group) != []


class Reconstruction(torch.nn.MSELoss):
    def forward(self, loss, original):
        return super().forward(loss, original)


def test_a_loss_keeps_its_own_keywords():
    with safeddp.init():
        assert Reconstruction()(loss=torch.ones(1), original=torch.zeros(1)) == 1


def everything():
    """Return what each loaded module and each of its classes holds, and the process's settings."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks
    from torch.utils.data._utils.collate import default_collate_fn_map

    found = {("environment", name): value for name, value in os.environ.items()}
    found["signals"] = [signal.getsignal(number) for number in signal.valid_signals()]
    found["others"] = [*sys.meta_path, *_global_optimizer_pre_hooks.values(), *default_collate_fn_map.values()]
    found["open files"] = resource.getrlimit(resource.RLIMIT_NOFILE)
    for name, module in list(sys.modules.items()):
        owners = [module, *(each for each in vars(module).values() if type(each) in CLASSES)] if module else []
        for owner in owners:
            found.update({(name, id(owner), key): id(each) for key, each in vars(owner).items() if is_code(each)})
    return found


CLASSES = (type, type(torch.nn.Module), type(torch.distributed.ProcessGroup), type(torchmetrics.Metric))


def is_code(value):
    return issubclass(type(value), (types.FunctionType, types.BuiltinFunctionType, type, classmethod, property))


ROOT_LOGGER = records._Logger(logging.WARNING, True, [records._Handler(0, "elsewhere", logging.CRITICAL, None, None)])


def switch_everything_on():
    use_what_is_on_demand()
    run.take_over_spawn()
    protections.apply(
        "caller_logging", lambda patch: records.carry_over(patch, records.Setup({"": ROOT_LOGGER}, 0, 2, False))
    )
    assert set(protections.applied()) == set(registry.NAMES)


def test_undoing_restores_every_target(monkeypatch):
    with safeddp.init():  # which imports what the installers need
        switch_everything_on()
    targets, replace = [], Patcher.replace

    def noting(patch, owner, name, new):
        targets.append((owner, name, vars(owner).get(name)))
        replace(patch, owner, name, new)

    monkeypatch.setattr(Patcher, "replace", noting)
    before = everything()
    with safeddp.init():
        switch_everything_on()
        assert len([key for key, each in everything().items() if before.get(key) != each]) > 40
        assert len({(id(owner), name) for owner, name, _ in targets}) == len(targets) > 35  # each is patched once
    assert [(owner, name) for owner, name, original in targets if vars(owner).get(name) is not original] == []
    assert {key for key, each in everything().items() if before.get(key) != each} == set()


class Library:
    def call(self):
        return ["stock"]


def naming(name):
    return lambda original, self, /: [name, *original(self)]


def test_handlers_run_in_their_declared_order_however_they_come_and_go():
    stock, patchers = Library.call, {order: Patcher(order) for order in (2, 0, 1)}
    for order, patch in patchers.items():
        patch.wrap(Library, "call", naming(order))
    assert (Library().call(), Library.call.__wrapped__) == ([2, 1, 0, "stock"], stock)
    patchers.pop(1).close()
    assert Library().call() == [2, 0, "stock"]
    for patch in patchers.values():
        patch.close()
    assert Library.call is stock


def test_another_librarys_patch_on_top_of_ours_keeps_working():
    with Patcher(0) as first, Patcher(1) as second:
        first.wrap(Library, "call", naming("first"))
        ours = Library.call
        Library.call = functools.wraps(ours)(lambda self: ["theirs", *ours(self)])
        second.wrap(Library, "call", naming("second"))
        assert Library().call() == ["second", "theirs", "first", "stock"]
    assert Library().call() == ["stock"]


def test_an_installer_that_fails_halfway_leaves_nothing_behind(monkeypatch):
    stock = torch.cuda.set_device
    monkeypatch.delattr(torch.accelerator, "set_device_index")  # own_gpu's second target
    with caught_warnings() as caught, safeddp.init(disable=["visible_gpus"]):
        assert torch.cuda.set_device is stock
    assert len(caught) == 1
    assert "'own_gpu' is off" in caught[0]


def test_a_private_name_is_still_found_under_another_librarys_patch(monkeypatch):
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    stock = iterator.__init__
    monkeypatch.setattr(iterator, "__init__", lambda *args: stock(*args))
    with caught_warnings() as caught, safeddp.init():
        assert protections.is_on("loader_seeds")
    assert caught == []


def test_a_scripts_wrapper_of_a_patched_function_can_be_pickled():
    with safeddp.init():
        wrapper = functools.wraps(torch.distributed.new_group)(lambda: 1)
        assert cloudpickle.loads(cloudpickle.dumps(wrapper))() == 1
