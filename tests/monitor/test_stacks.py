"""The monitor reads other threads' stacks, and must never be the one to destroy their locals."""

import gc
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import safeddp
from safeddp.utils import stacks, timing
from tests.helpers import run_python

pytestmark = pytest.mark.internals


def foreign_destructions(seconds):
    """Make short calls, and return how many of their locals were destroyed on another thread."""
    own, foreign, interval = threading.get_ident(), [], sys.getswitchinterval()

    class Guard:
        def __del__(self):
            if threading.get_ident() != own:
                foreign.append(1)

    def call():
        guard = Guard()
        for _ in range(50):
            id(guard)

    end = time.monotonic() + seconds
    sys.setswitchinterval(1e-6)
    try:
        while time.monotonic() < end and not foreign:
            call()
    finally:
        sys.setswitchinterval(interval)
    return len(foreign)


def while_read_by(read, seconds):
    with ThreadPoolExecutor(1) as pool:
        thread, result = pool.submit(threading.get_ident).result(), pool.submit(foreign_destructions, seconds)
        while not result.done():
            frame = read(thread)
            time.sleep(1e-4)
            del frame
        return result.result()


def test_a_held_frame_takes_its_locals_to_the_reader_and_a_copy_does_not():
    assert while_read_by(lambda thread: sys._current_frames().get(thread), 30) > 0
    assert while_read_by(lambda thread: (stacks.thread_ids(), stacks.innermost_frame(thread)), 1) == 0


def test_nor_does_it_beside_an_audit_hook():
    code = f"""
from {__name__} import stacks, sys, while_read_by
sys.addaudithook(lambda event, args: None)
print(while_read_by(stacks.innermost_frame, 4))
"""
    assert run_python("-c", code) == (0, "0\n")


def test_the_monitor_destroys_none_of_a_ranks_locals(three_ranks):
    assert three_ranks(foreign_destructions, 15 * timing.TICK) == [0, 0, 0]


def test_a_copy_gives_the_traceback_of_the_frame():
    copied, real = traceback.format_stack(stacks.innermost_frame(threading.get_ident())), traceback.format_stack()
    assert copied[: len(real)] == real


def test_a_thread_that_has_ended_has_no_stack():
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_ident).result()
        assert thread in stacks.thread_ids()
    assert stacks.innermost_frame(thread) is None


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        stacks.innermost_frame(threading.get_ident())
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


def test_no_other_module_reads_a_threads_frames():
    sources = Path(safeddp.__file__).parent.rglob("*.py")
    assert [each.name for each in sources if "_current_frames" in each.read_text()] == ["stacks.py"]
