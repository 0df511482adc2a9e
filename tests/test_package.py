"""The promises that hold for the package as a whole."""

import ast
import graphlib
import inspect
import pickle
import re
import textwrap

import pytest

import safeddp
from tests.helpers import ROOT, run_python

LAYERS = ["errors", "utils", "system", "compat", "patching", "distributed", "ranks", "model", "training", "checkpoint"]
LAYERS += [
    "data",
    "inference",
    "diagnostics",
    "session",
    "launcher",
    "rehearsal",
    "lightning",
    "__init__",
    "cli",
    "__main__",
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
    for path in (ROOT / "safeddp").rglob("*.py")
}


def test_every_public_name_resolves_and_has_a_docstring_for_the_reference():
    for name in safeddp.__all__:
        assert getattr(safeddp, name).__name__ == name
        assert getattr(safeddp, name).__doc__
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


def imported_by(source):
    """Return the modules of safeddp that a source imports, in any spelling and at any depth."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            named = (f"{node.module}.{each.name}" for each in node.names)
            found |= {name if name in SOURCES else node.module for name in named}
        elif isinstance(node, ast.Call) and re.search("import_module|resolve_name|__import__", ast.unparse(node.func)):
            # Only the package's lazy names may, which it also imports for type checkers.
            assert "safeddp" not in ast.unparse(node) or source == SOURCES["safeddp"], "an import in a string"
        elif (
            isinstance(node, ast.Call)
            and re.search(r"\.(wrap|replace)$", ast.unparse(node.func))
            and len(node.args) == 3
        ):
            owner = ast.unparse(node.args[0]).partition(".")[0]
            is_imported = re.search(rf"^from safeddp\S* import .*\b{re.escape(owner)}\b", source, re.M)
            assert not is_imported or owner == "tag", "a patch of safeddp's own code"
    return found & SOURCES.keys()


def check_imports(sources):
    def layer(module):
        return LAYERS.index([*module.split("."), "__init__"][1])

    graph = {module: imported_by(source) for module, source in sources.items()}
    for module, imported in graph.items():
        assert [each for each in imported if layer(each) > layer(module)] == [], module
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_imports_a_higher_layer_and_there_is_no_cycle():
    check_imports(SOURCES)


@pytest.mark.parametrize(
    "line",
    [
        "from safeddp import launcher",
        "from safeddp import launch",
        "import safeddp",
        "import safeddp.lightning",
        "from safeddp.lightning import SafeDDPStrategy",
        "def later():\n    from safeddp.session import table",
        "importlib.import_module('safeddp.errors')",
        "from safeddp.utils import messages\npatch.wrap(messages, 'warn', print)",
        "from ..launcher import api",
        "from safeddp.model import prepared",  # a cycle within the layer
    ],
)
def test_a_wrong_import_is_found(line):
    with pytest.raises((AssertionError, graphlib.CycleError)):
        check_imports({**SOURCES, "safeddp.model.plain": line})


def test_each_public_function_documents_its_arguments_and_an_example():
    for name in safeddp.__all__:
        if inspect.isfunction(function := getattr(safeddp, name)):
            described = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
            assert set(inspect.signature(function).parameters) <= set(described), name
            example = inspect.getdoc(function).partition("Example:\n")[2]
            assert f"safeddp.{name}(" in ast.unparse(ast.parse(textwrap.dedent(example))), name


def test_a_worker_error_survives_pickling():
    error = pickle.loads(pickle.dumps(safeddp.WorkerError("Rank 3 raised", 3)))
    assert (str(error), error.rank) == ("Rank 3 raised", 3)
