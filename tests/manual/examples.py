"""The code blocks of the README and the manual, for tests to run as they stand."""

import random
import re
import sys
import time
from collections import defaultdict
from types import SimpleNamespace

import monai
import torch

import safeddp
from tests.helpers import ROOT, caught_warnings


def _read_blocks():
    found = defaultdict(str)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        heading = None
        for title, language, code in re.findall(r"^#+ (.*?)$|^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.M | re.S):
            heading = title or heading
            if code:
                found[page.stem, heading, language] += code
    return dict(found)


BLOCKS = _read_blocks()


def example(page, heading, language="python"):
    """Return the code under a heading. Spell the arguments out, since a test searches for these calls."""
    return BLOCKS[page, heading, language]


def follow(code, **given):
    """Run a block, which must give no warning, and return its variables."""
    names = {"safeddp": safeddp, "torch": torch, "monai": monai, "random": random, "sys": sys, "time": time, **given}
    names["device"] = safeddp.context().device
    with caught_warnings() as warned:
        exec(compile(code, "example", "exec"), names)
    assert not warned
    return SimpleNamespace(**names)
