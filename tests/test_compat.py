"""Every private name is in compat/, and one that moves costs only what is declared to need it.

A move is simulated on our side: safeddp is imported afresh with the name misspelt throughout its source. To safeddp
that is the same as a library that has renamed it, and the library itself still works.
"""

import ast
import contextlib
import gc
import importlib
import json
import os
import re
import sys
from datetime import timedelta
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from unittest import mock

import ignite.metrics
import pytest
import torch
import torch.distributed.fsdp
import torchmetrics
from monai import transforms as T
from monai.data import MetaTensor, ThreadBuffer
from monai.losses import DiceLoss
from monai.metrics import MSEMetric
from monai.networks.nets.swin_unetr import PatchMerging
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from safeddp.compat import cpython, libraries, lightning, private, torch_core, torch_distributed, torch_loaders
from safeddp.patching import protections
from safeddp.patching.registry import TABLE
from safeddp.system import network
from tests.helpers import ROOT, caught_warnings, failure, python

MODULES = (cpython, libraries, lightning, torch_core, torch_distributed, torch_loaders)
DOCUMENTED = {"_asdict", "_fields", "_replace", "_getframe", "_current_frames", "_exit"}
IN_FILES = {"_orig_mod", "_metadata", "_modules", "_extra_state", "_core", "_local", "_reconstruct"}
CASES = [MetaTensor(torch.arange(16.0).add(index).sin().reshape(1, 4, 4)) for index in range(4)]


def parts_that_can_move(path):
    *parents, last = re.split("[.:]", path)
    return {last, *(each for each in parents if each.startswith("_"))}


USERS = {}
for declared in private.NAMES:
    for part in parts_that_can_move(declared.path) if declared.users else ():
        USERS.setdefault(part, set()).update(declared.users)


def foreign_private_names(sources):
    """Return the private names that the sources use, and do not define themselves or override."""
    own, used = set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_on_self = ast.unparse(node.value) in ("self", "super()")
            if is_on_self and isinstance(node.ctx, ast.Store):
                own.add(node.attr)
            used.add((node.attr, is_on_self))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [getattr(node, "module", ""), *(each.name for each in node.names)]
            used |= {(part, False) for name in names for part in name.split(".")}
        elif isinstance(node, ast.keyword) and node.arg:
            used.add((node.arg, False))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            used |= {(part, False) for part in str(node.value).split(".")}
    return {
        name
        for name, is_on_self in used
        if re.match("_[A-Za-z]", name) and not name.startswith("_safeddp") and name not in DOCUMENTED | IN_FILES
        if name not in own or (name in USERS and not is_on_self)
    }


def test_no_private_name_is_used_outside_compat():
    sources = [path.read_text() for path in (ROOT / "safeddp").rglob("*.py") if path.parent.name != "compat"]
    ours_in_strings = {"_is_built", "_sync_group", "_viewed", "_bytes"}
    assert foreign_private_names(sources) - ours_in_strings == set()
    strays = ["from torch._a import b", "x._b", "getattr(x, '_c')", "self._d()", "self._dataset = x._dataset"]
    assert foreign_private_names(strays) == {"_a", "_b", "_c", "_d", "_dataset"}


@pytest.mark.internals
def test_every_name_exists_here_and_is_used():
    source = "".join(path.read_text() for path in (ROOT / "safeddp").rglob("*.py"))
    for module in MODULES:
        for variable, declared in vars(module).items():
            if isinstance(declared, private.Private) and declared.users:
                declared.locate()
                is_overridden = f"def {declared.name}(" in source
                assert is_overridden or len(re.findall(rf"\b{variable}\b", source)) > 1, variable


class Misspelling:
    """An import hook for safeddp's own modules."""

    def __init__(self, name):
        self.name = name

    def find_spec(self, module, path=None, target=None):
        spec = PathFinder.find_spec(module, path) if module.partition(".")[0] == "safeddp" else None
        if spec and (self.name.startswith("_") or ".compat." in module):
            pattern = rf"\b{self.name}\b" if self.name.startswith("_") else rf'(?<=[.:}}]){self.name}(?=")'
            source, count = re.subn(pattern, f"{self.name}_moved", Path(spec.origin).read_text())
            if count:
                spec.loader = SourceFileLoader(module, spec.origin)
                spec.loader.get_code = lambda name: compile(source, spec.origin, "exec")
        return spec


def ours(module=""):
    return importlib.import_module(f"safeddp.{module}".rstrip("."))


def train(folder):
    safeddp = ours()
    torch.manual_seed(0)
    dataset = safeddp.SharedCacheDataset(CASES, [T.ScaleIntensity()], progress=False)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = safeddp.train_loader(dataset, 2 // safeddp.context().world_size, **options)
    model = safeddp.prepare(nn.Conv2d(1, 1, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in ThreadBuffer(loader):
        optimizer.zero_grad()
        DiceLoss(sigmoid=True)(model(batch.double()), batch > 0.5).backward()
        optimizer.step()
        assert not safeddp.should_stop()
    safeddp.save_checkpoint(folder / "last.pt", {"model": model, "optimizer": optimizer})
    return safeddp.load_checkpoint(folder / "last.pt")["model"]["weight"].item()


def aggregate():
    metrics = (
        MSEMetric(),
        torchmetrics.MeanSquaredError(),
        ignite.metrics.EpochMetric(lambda a, b: (a - b).mean().item()),
    )
    pair = torch.ones(1, 1), torch.zeros(1, 1)
    metrics[0](*pair), metrics[1].update(*pair), metrics[2].update(pair)
    assert [float(ours().aggregate(each)) for each in metrics] == [1, 1, 1]


def save_zero(folder):
    optimizer = ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD)
    ours().save_checkpoint(folder / "zero.pt", {"optimizer": optimizer}, collective=True)


def save_metric(folder):
    metric = MSEMetric()
    metric(torch.ones(1, 1), torch.zeros(1, 1))
    ours().save_checkpoint(folder / "metric.pt", {"metric": metric}, collective=True)


def take_turns():
    with ours().main_first():
        pass


def load_legacy():
    layer = PatchMerging(1)
    ours().load_weights(layer, layer.state_dict(), legacy_patch_merging=True)


def launch():
    with mock.patch.dict(os.environ, {"TORCHELASTIC_RUN_ID": "safeddp-alone"}):
        ours().launch(print, nprocs=1)


def rehearse():
    platform = ours("rehearsal.platform")
    platform.VirtualPlatform(platform.Plan("", 2, 1, None)).set_up_rank()


def try_without(name, folder):
    """Return the trained weight, the protections that are off, the warnings, and the features' errors."""
    for module in [each for each in sys.modules if each.partition(".")[0] == "safeddp"]:
        del sys.modules[module]
    in_a_rank = {
        "aggregate": aggregate,
        "saving ZeRO": lambda: save_zero(folder),
        "saving a running metric": lambda: save_metric(folder),
        "sync_loss": lambda: ours().sync_loss(DiceLoss())(torch.ones(1, 1, 2), torch.ones(1, 1, 2)),
        torch_distributed.MAIN_FIRST: take_turns,
        "legacy_patch_merging": load_legacy,
        "convert_sync_batchnorm": lambda: ours().convert_sync_batchnorm(nn.BatchNorm1d(1))(torch.randn(2, 1)),
    }
    # These would take seconds, so they are only called where they must refuse.
    refusing = {
        cpython.LAUNCH: launch,
        cpython.COMMAND: lambda: ours("cli.run").Command(None, None, {}, None).run(),
        cpython.REHEARSAL: rehearse,
        lightning.STRATEGY: lambda: ours("lightning").SafeDDPStrategy(),
    }
    with mock.patch.object(sys, "meta_path", [Misspelling(name), *sys.meta_path]), caught_warnings() as caught:
        with ours().init(timeout=60):
            weight = train(folder)
            errors = {user: failure(function) for user, function in in_a_rank.items()}
            off = sorted(ours("patching.protections").unavailable())
        errors.update({user: failure(function) for user, function in refusing.items() if user in USERS[name]})
        for feature in USERS[name] & {torch_core.INPUT_COPIES, torch_core.NO_KERNELS, torch_core.TRACED_GPUS}:
            ours("compat").usable(feature)  # as a GPU rank or a rehearsal would
    return weight, off, caught, {user: text for user, text in errors.items() if text != "no error"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moved")
    store = network.serve_store("127.0.0.1", 0, timedelta(seconds=60))  # which outlives each round, as torchrun's does
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(python("-m", __name__, folder, env={**env, "RANK": rank, "LOCAL_RANK": rank}))
            for rank in "01"
        ]
        outputs = [each.communicate(timeout=800)[0][-3000:] for each in tasks]
        assert [each.returncode for each in tasks] == [0, 0], "\n".join(outputs)
    return json.loads((folder / "0.json").read_text())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with protections.restoring():
        return train(tmp_path_factory.mktemp("alone"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", sorted(USERS))
def test_a_moved_name_is_named_and_training_goes_on(results, alone, name):
    weight, off, warnings, errors = results[name]
    assert weight == pytest.approx(alone, abs=1e-9)
    assert set(off) == USERS[name] & TABLE.keys()
    told = [re.match(r".*?: (?:The protection '(\w+)'|(.+?)) is off, because", each) for each in warnings]
    features = [each[1] or each[2] for each in told if each]
    assert sorted([*features, *errors]) == sorted(USERS[name])
    for text in (*errors.values(), *(each.string for each in told if each)):
        assert f"{name}_moved" in text


if __name__ == "__main__":
    gc.freeze()  # or each fresh import of safeddp sets off a collection of all that torch and MONAI hold
    folder = Path(sys.argv[1])
    found = {name: try_without(name, folder) for name in sorted(USERS)}
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
