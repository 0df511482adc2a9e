"""breakpoint() in a rank, on a real terminal."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from tests.helpers import ROOT, run_python, write_script

pytestmark = pytest.mark.internals
SCRIPT = """
    import sys, torch, torch.distributed as dist, safeddp

    def worker(rank):
        value = torch.tensor(rank + 20)
        if rank == 1:
            breakpoint()
        dist.all_reduce(value)
        breakpoint()
        dist.all_reduce(value)
        dist.barrier()  # so that nothing is printed while a prompt is drawn
        print("sum", value.item())

    if __name__ == "__main__":
        safeddp.launch(worker, nprocs=2, warn_after=1, timeout=5, log_dir=(sys.argv[1:] or [None])[0])
    """
# For Ctrl-C the terminal must be the session's own, and a shell makes its background jobs ignore SIGINT.
ATTACH = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.executable, sys.argv[1:])
"""


class Terminal:
    def __init__(self, fd):
        self.fd, self.shown, self._read = fd, "", 0

    def expect(self, pattern, limit=90):
        deadline = time.monotonic() + limit
        while not (found := re.compile(pattern).search(self.shown, self._read)):
            assert select.select([self.fd], [], [], max(deadline - time.monotonic(), 0))[0], f"{pattern}\n{self.shown}"
            self.shown += os.read(self.fd, 4096).decode()
        self._read = found.end()
        return found

    def prompt(self):
        return int(self.expect(r"\[rank (\d)\] \(Pdb\) ")[1])

    def type(self, text):
        os.write(self.fd, text.encode())


@contextlib.contextmanager
def on_terminal(*args):
    controller, terminal = os.openpty()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "dumb"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = [sys.executable, "-c", ATTACH, sys.executable, *args]
    with subprocess.Popen(command, env=env, start_new_session=True, **streams) as process:
        try:
            yield Terminal(controller), process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            os.close(controller)
            os.close(terminal)


@pytest.mark.parametrize("starter", ["launch", "log_dir", "torchrun"])
@pytest.mark.slow
def test_the_ranks_get_the_prompt_in_turn_and_the_others_wait_with_no_alarm(tmp_path, starter):
    before = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    words = [*before * (starter == "torchrun"), write_script(tmp_path, SCRIPT), *[tmp_path] * (starter == "log_dir")]
    with on_terminal(*words) as (terminal, process):
        assert terminal.prompt() == 1
        if starter != "torchrun":
            time.sleep(6 * (starter == "launch") + 0.3)  # past warn_after and timeout
            terminal.type("\3")
            assert terminal.prompt() == 1
        terminal.type("p value * 2\n")
        terminal.expect(r"tensor\(42\)")
        terminal.prompt()
        terminal.type("c\n")
        first = terminal.prompt()
        # Step on into the collective, which lasts until the other rank has had its turn.
        for _ in range(3):
            terminal.type("n\n")
            if terminal.prompt() != first:
                break
        terminal.type("p value\n")
        terminal.expect(r"tensor\(41\)")
        assert terminal.prompt() == 1 - first
        terminal.type("c\n")
        assert terminal.prompt() == first
        terminal.type("c\n")
        terminal.expect("sum 82")
        assert process.wait(60) == 0, terminal.shown
        assert "waited" not in terminal.shown
        assert "no progress" not in terminal.shown


def test_a_rank_that_dies_at_its_prompt_leaves_the_terminal_as_it_was(tmp_path):
    with on_terminal(write_script(tmp_path, SCRIPT)) as (terminal, process):
        modes = termios.tcgetattr(terminal.fd)
        terminal.prompt()
        terminal.type("import os, tty; tty.setcbreak(0); os.kill(os.getpid(), 9)\n")
        terminal.expect("WorkerError: Rank 1")
        assert (process.wait(60), termios.tcgetattr(terminal.fd)) == (1, modes)


@pytest.mark.preloaded
def test_without_a_terminal_it_says_what_to_do(tmp_path):
    status, output = run_python(write_script(tmp_path, SCRIPT), stdin=subprocess.DEVNULL)
    assert status == 1
    assert re.search(
        r"rank 1 has come to a breakpoint, but .* no terminal.*\n  train.py:\d in worker.*\n.*--pty", output
    )
