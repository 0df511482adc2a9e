import ast
import copy
import re
import zipfile

import lightning
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from monai.networks import save_state
from monai.networks.nets import DynUNet, ViT
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import safeddp
from tests.helpers import caught_warnings, save_as_if_from_gpu

pytestmark = pytest.mark.internals


def network(classes=2):
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, classes)})


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


def assert_loads(source, expected, model=None, **options):
    model = network() if model is None else model
    report = safeddp.load_weights(model, source, **options)
    assert_close(
        list(model.state_dict().values()),
        [each.to(own.dtype) for each, own in zip(expected.values(), model.state_dict().values(), strict=True)],
    )
    return report


@given(
    entries=st.lists(st.sampled_from(["state_dict", "model", "net", "network_weights", "any"]), max_size=2),
    prefixes=st.lists(st.sampled_from(["module.", "_orig_mod.", "net.", "_model.", "body.", "0."]), max_size=4),
    compiled_part=st.booleans(),
)
def test_weights_are_found_under_any_entries_and_prefixes(entries, prefixes, compiled_part):
    weights = network().state_dict()
    content = {
        name.replace("head.", "head._orig_mod.") if compiled_part else name: each for name, each in weights.items()
    }
    content = prefixed(content, "".join(prefixes))
    for entry in entries:
        content = {entry: content, "epoch": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}
    assert assert_loads(content, weights) == safeddp.LoadReport(list(weights), [], [], [])


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self._model, self.loss = net, nn.CrossEntropyLoss(torch.ones(2))


def by_lightning(model, path):
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Lit(model))
    trainer.save_checkpoint(path)


def by_ignite(model, path):
    engine = Engine(lambda *_: None)
    engine.run([0])
    Checkpoint({"net": model, "trainer": engine}, lambda content, *_: torch.save(content, path))(engine)


WRITERS = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "legacy": lambda model, path: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "gpu": lambda model, path: save_as_if_from_gpu(model.state_dict(), path),
    "safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "wrapped": lambda model, path: torch.save(torch.compile(nn.DataParallel(model)).state_dict(), path),
    "bundle": lambda model, path: save_state({"model": model}, path),
    "lightning": by_lightning,
    "ignite": by_ignite,
    "safeddp": lambda model, path: safeddp.save_checkpoint(path, {"model": model}),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("writer", WRITERS)
def test_files_from_real_writers(tmp_path, monkeypatch, writer, dtype):
    monkeypatch.setenv("HOME", str(tmp_path))
    source, model = network().to(dtype), network()
    WRITERS[writer](source, tmp_path / "weights.bin")
    report = assert_loads("~/weights.bin", source.state_dict(), model)
    assert report.unexpected == (["loss.weight"] if writer == "lightning" else [])
    (tmp_path / "weights.bin").write_bytes(b"")  # a tensor that still pointed into it would now crash
    assert_close(model.head.weight, source.head.weight.float())


def test_the_model_may_be_wrapped_lazy_or_hold_the_network(capsys):
    weights = network().state_dict()
    assert_loads(weights, weights, torch.compile(safeddp.prepare(network())))
    assert capsys.readouterr().out == "safeddp: loaded 9 of 9 tensors (100.0% of the parameters) from the checkpoint\n"
    assert_loads(weights, weights, nn.ModuleDict({"net": network()}))
    assert_loads(prefixed(weights, "net."), weights, nn.ModuleDict({"module": network()}))
    lazy = network()
    lazy.head = nn.LazyLinear(2)
    assert_loads(weights, weights, lazy)
    with pytest.raises(safeddp.CheckpointError, match="several parts of the model: 'teacher', 'student'"):
        safeddp.load_weights(nn.ModuleDict({"teacher": network(), "student": network()}), weights)


def test_tied_tensors_need_only_one_of_their_names():
    source, model = (DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3) for _ in range(2))
    assert len(dict(source.named_parameters())) < len(source.state_dict())
    assert assert_loads(dict(source.named_parameters()), source.state_dict(), model).missing == []


@pytest.mark.parametrize("layout", ["entries", "prefixes", "averaged"])
def test_a_model_and_its_ema_copy_need_a_key(layout):
    sets = network().state_dict(), network().state_dict()
    averaged = AveragedModel(network())
    averaged.module.load_state_dict(sets[1])
    content = {
        "entries": {"model": sets[0], "ema": sets[1]},
        "prefixes": {"state_dict": {**prefixed(sets[0], "net."), **prefixed(sets[1], "net_ema.")}},
        "averaged": {"model": {**sets[0], **prefixed(averaged.state_dict(), "ema.")}},
    }[layout]
    with pytest.raises(safeddp.CheckpointError, match="2 sets of weights that fit equally well") as caught:
        safeddp.load_weights(network(), content)
    for key, weights in zip(re.findall(r"key='(.*?)'", str(caught.value)), sets, strict=True):
        assert_loads(content, weights, key=key)
    with pytest.raises(safeddp.CheckpointError, match="no weights under key='best'"):
        safeddp.load_weights(network(), content, key="best")
    assert_loads({"model": sets[0], "best": copy.deepcopy(sets[0])}, sets[0])


def test_a_step_count_does_not_decide_for_the_ema_copy_and_unused_tensors_are_shown(capsys):
    older = {name: each for name, each in network().state_dict().items() if "tracked" not in name}
    with pytest.raises(safeddp.CheckpointError, match="key='model' or key='ema'"):
        safeddp.load_weights(network(), {"model": older, "ema": network().state_dict()})
    safeddp.load_weights(nn.Linear(1, 1, bias=False), {"net": nn.Linear(1, 1).state_dict()})
    assert "under 'net'; 1 of the file's unused: bias" in capsys.readouterr().out


def suggestion(model, weights, option):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(safeddp.CheckpointError) as caught:
        safeddp.load_weights(model, weights)
    assert_close(model.state_dict(), before)
    return str(caught.value), ast.literal_eval(re.search(rf"{option}=(.*)\.$", str(caught.value), re.MULTILINE)[1])


def test_another_shape_is_an_error_whose_advice_works(capsys):
    model, weights = network(), network(classes=5).state_dict()
    message, patterns = suggestion(model, weights, "allow_missing")
    assert "head.weight: [5, 3] in the file, [2, 3] in the model" in message
    assert patterns == ["head.*"]
    assert safeddp.load_weights(model, weights, allow_missing=patterns).mismatched == ["head.weight", "head.bias"]
    assert "7 of 9 tensors (65.2% of the parameters)" in capsys.readouterr().out


def test_another_name_is_an_error_whose_advice_works():
    source = network().state_dict()
    weights = {name.replace("head", "fc"): each for name, each in source.items()}
    message, rename = suggestion(network(), weights, "rename")
    assert "head.weight: not in the file, whose nearest is fc.weight" in message
    assert_loads(weights, source, rename=rename)
    assert_loads(weights, source, rename=lambda name: name.replace("fc", "head"))
    with pytest.raises(safeddp.CheckpointError, match="the same name"):
        safeddp.load_weights(network(), weights, rename={"fc": "body.0"})


@pytest.mark.parametrize("has_body", [True, False])
def test_no_rename_is_advised_for_a_layer_of_another_shape_though_its_bias_fits(has_body):
    weights = {name: each for name, each in network().state_dict().items() if has_body and "head" not in name}
    with pytest.raises(safeddp.CheckpointError) as caught:
        safeddp.load_weights(network(), {**weights, "heads.weight": torch.ones(2, 7), "heads.bias": torch.ones(2)})
    assert "head.weight: not in the file" in str(caught.value)
    assert "'heads'" not in str(caught.value)


@pytest.mark.parametrize("content", [{}, {"epoch": 1}, {"other.weight": torch.ones(7)}, {"head.bias": torch.ones(7)}])
def test_loading_nothing_is_always_an_error(content):
    with pytest.raises(safeddp.CheckpointError, match="No tensor in the checkpoint fits"):
        safeddp.load_weights(network(), content, allow_missing=["*"])


def own_load(prefix):
    with caught_warnings() as caught:
        network().load_state_dict(prefixed(network().head.state_dict(), prefix), strict=False)
    return caught


def test_under_launch_a_scripts_own_load_of_nothing_is_warned_of(two_ranks):
    assert own_load("module.") == []
    (message,), _ = two_ranks(own_load, "module.")
    assert re.match(r"test_weights.py:\d+: NOTHING WAS LOADED.*module.weight.*body.0.weight", message)
    assert two_ranks(own_load, "head.") == [[], []]


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED, None])
def test_a_file_that_was_zipped_again_is_read_and_only_torchs_own_is_mapped(tmp_path, monkeypatch, compression):
    path, calls, load = tmp_path / "weights.pt", [], torch.load
    torch.save(network().state_dict(), path)
    if compression is not None:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(path := tmp_path / "again.pt", "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    monkeypatch.setattr(torch, "load", lambda *args, **options: calls.append(options["mmap"]) or load(*args, **options))
    assert_loads(path, load(path))
    assert calls == [compression is None]


class Calibrated(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        if isinstance(state, str):
            raise ValueError("unknown calibration")
        self.extra = state


@pytest.mark.parametrize("extra", [0.9, None, {"levels": [torch.arange(3)]}, torch.arange(3)], ids=str)
def test_extra_state_is_restored_as_by_load_state_dict(tmp_path, extra):
    saved = nn.Sequential(Calibrated(extra), Calibrated(1))
    stock, ours = (nn.Sequential(Calibrated(torch.ones(1)), Calibrated()) for _ in range(2))
    stock.load_state_dict(saved.state_dict())
    torch.save({"net": prefixed(saved.state_dict(), "module.")}, tmp_path / "weights.pt")
    assert safeddp.load_weights(ours, tmp_path / "weights.pt").loaded == list(saved.state_dict())
    (tmp_path / "weights.pt").write_bytes(b"")  # a tensor that still pointed into it would now crash
    assert_close(ours.state_dict(), stock.state_dict())


def test_extra_state_that_is_missing_unused_ambiguous_or_rejected_is_named():
    model, weights = Calibrated(1), Calibrated(2).state_dict()
    message, patterns = suggestion(model, nn.Linear(2, 2).state_dict(), "allow_missing")
    assert ("_extra_state: not in the file" in message, patterns) == (True, ["_extra_state"])
    assert safeddp.load_weights(nn.Linear(2, 2), weights).unexpected == ["_extra_state"]
    with pytest.raises(safeddp.CheckpointError, match="key='a' or key='b'"):
        safeddp.load_weights(model, {"a": weights, "b": {**weights, "_extra_state": 3}})
    before, rejected = copy.deepcopy(model.state_dict()), Calibrated("other").state_dict()
    with pytest.raises(safeddp.CheckpointError, match="unknown calibration"):
        safeddp.load_weights(model, rejected)
    assert_close(model.state_dict(), before)
    safeddp.load_weights(
        model, rejected, rename=lambda name: None if "extra" in name else name, allow_missing="_extra*"
    )


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.seen = metadata
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_layer_learns_the_version_that_its_state_has():
    model = nn.Sequential(Versioned(1, 1))
    safeddp.load_weights(model, nn.ModuleDict({"net": nn.Sequential(Versioned(1, 1))}).state_dict())
    assert model[0].seen == {"version": 7}


def test_cross_attention_is_demanded_only_where_it_is_used():
    def older(model):
        return {name: each for name, each in model.state_dict().items() if "cross_attn" not in name}

    source, model = (ViT(1, 8, 4, 8, 8, num_layers=1, num_heads=1, spatial_dims=2) for _ in range(2))
    missing = safeddp.load_weights(model, older(source)).missing
    assert "blocks.0.norm_cross_attn.weight" in missing
    assert_close(model(image := torch.rand(1, 1, 8, 8)), source(image))
    block = type(model.blocks[0])(8, 8, 1, with_cross_attention=True)
    with pytest.raises(safeddp.CheckpointError, match=r"norm_cross_attn\.weight: not in the file"):
        safeddp.load_weights(block, older(block))
