"""The manual is short, whole, and tied to the code."""

import ast
import re

import safeddp
from safeddp.patching import registry
from tests.helpers import ROOT
from tests.manual.examples import BLOCKS


def test_every_block_is_taken_by_a_test():
    taken = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        if "example(" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "example":
                    taken.add((*map(ast.literal_eval, node.args), "python")[:3])
    assert taken == set(BLOCKS)


def test_it_has_at_most_14000_words():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) <= 14_000


def test_the_reference_has_every_public_name():
    names = re.findall(r":: safeddp\.(\w+)$", (ROOT / "docs/api.rst").read_text(), re.MULTILINE)
    assert sorted(names) == sorted(safeddp.__all__)


def test_one_table_names_every_protection_once():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/protections.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(first_cells))) == sorted(registry.NAMES)


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
                assert anchor in anchors, (page.name, anchor)
