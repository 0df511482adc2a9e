"""The promises that hold for the package as a whole."""

import ast
import pickle
import re

import pytest

import safeddp
from safeddp.patching import registry
from tests.helpers import ROOT, run_python

LAYERS = [
    "model",
    "data",
    "evaluation",
    "checkpoint",
    "monitor",
    "launcher",
    "rehearsal",
    "lightning.py",
    "cli",
    "__main__.py",
]


def test_every_public_name_resolves_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in safeddp.__all__:
        assert getattr(safeddp, name).__name__ == name
        assert f"`{name}" in reference
    with pytest.raises(AttributeError, match="lanch"):
        safeddp.lanch  # noqa: B018


def test_importing_changes_nothing_and_loads_no_optional_package():
    code = """
import sys, safeddp
assert "torch" not in sys.modules
import torch, torch.distributed as dist
def snapshot():
    return [dict(vars(each)) for each in (torch.cuda, dist, torch.nn.SyncBatchNorm, torch.utils.data.DataLoader)]
before = snapshot()
safeddp.launch, safeddp.prepare, safeddp.load_checkpoint, safeddp.gather, safeddp.setup_sharing
assert snapshot() == before and not torch.cuda.is_initialized()
assert not {"monai", "ignite", "torchmetrics", "lightning", "safetensors"} & set(sys.modules)
"""
    assert run_python("-c", code) == (0, "")


def test_imports_point_down():
    def layer(parts):
        return LAYERS.index(parts[0]) if parts[0] in LAYERS else -1

    for path in (ROOT / "safeddp").rglob("*.py"):
        own = path.relative_to(ROOT / "safeddp").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("safeddp.") and own != ("__init__.py",):
                assert layer(node.module.split(".")[1:]) <= layer(own), f"{path} imports {node.module}"


def test_the_docs_list_the_table_of_protections():
    rows = re.findall(r"^\| `(\w+)` \| (.+) \| (.+) \|$", (ROOT / "docs/protections.md").read_text(), re.MULTILINE)
    assert {name: (target, reason) for name, target, reason in rows} == {
        name: (entry.target, entry.reason) for name, entry in registry.TABLE.items()
    }


def test_a_worker_error_survives_pickling():
    error = pickle.loads(pickle.dumps(safeddp.WorkerError("Rank 3 raised", 3)))
    assert (str(error), error.rank) == ("Rank 3 raised", 3)
