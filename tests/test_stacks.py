"""Reading a thread's stack."""

import threading
import traceback
from unittest import mock

import pytest

from safeddp.utils import stacks

pytestmark = pytest.mark.internals


def test_it_parses_nothing_since_that_may_break_a_parse_on_another_thread():
    path, names = 'it\'s a "scán", line 1\\.py', {"stacks": stacks, "threading": threading}
    with mock.patch("ast.parse") as parse:
        exec(compile("frame = stacks.innermost_frame(threading.get_ident())", path, "exec"), names)
        text = "".join(traceback.format_stack(names["frame"]))
    assert (path in text, parse.called) == (True, False)
