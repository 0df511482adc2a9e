"""What differs between builds of Python. CI runs these on conda-forge's, which lack some of Linux's calls."""

import ast
import importlib
import os
import types

import pytest

from safeddp.system import memfd
from tests.helpers import ROOT

pytestmark = pytest.mark.internals
SYSTEM_MODULES = {"os", "signal", "fcntl", "resource", "mmap", "time", "socket", "select"}


def test_every_system_call_and_constant_that_the_source_names_exists_here():
    named = {
        (node.value.id, node.attr)
        for path in (ROOT / "safeddp").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in SYSTEM_MODULES
    }
    assert ("os", "preadv") in named
    assert [each for each in named if not hasattr(importlib.import_module(each[0]), each[1])] == []


@pytest.mark.parametrize("libc", ["current", "before glibc 2.27"])
def test_a_memory_file_needs_neither_pythons_function_nor_libcs(monkeypatch, libc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if libc != "current":
        monkeypatch.setattr(memfd, "_libc", types.SimpleNamespace(syscall=memfd._libc.syscall))
    assert memfd.why_unavailable() is None
    file = memfd.MemFile.create("test")
    file.append(b"shared")
    assert (memfd.reopen(file.address).read(0, 6).tobytes(), os.get_inheritable(file.fd)) == (b"shared", False)


def test_a_refusal_comes_with_its_reason(monkeypatch):
    with pytest.raises(OSError, match="Invalid argument"):
        memfd.memfd_create("x" * 300)
    monkeypatch.setattr(memfd, "_libc", types.SimpleNamespace(syscall=memfd._libc.syscall))
    monkeypatch.setitem(memfd._SYSCALL_NUMBERS, memfd.platform.machine(), 9999)  # as on a kernel before 3.17
    assert "Function not implemented" in memfd.why_unavailable()
