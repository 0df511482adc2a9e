"""The ranks' lines and log records."""

import itertools
import logging
import logging.handlers
import os
import re
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

import safeddp
from safeddp.launcher.output.relay import Log, Relay
from safeddp.session.lines import LineWriter
from safeddp.utils import timing
from tests.helpers import run_python

pytestmark = pytest.mark.internals
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # as under torchrun, and in many containers
WAYS = ["direct", pytest.param("unbuffered", marks=pytest.mark.slow), "relayed"]


class Prints:
    def __init__(self, letter):
        self.letter = letter

    def __len__(self):
        return 200

    def __getitem__(self, index):
        print(*self.letter * 4)
        return index


def prints(rank):
    letter = "ab"[rank]
    dist.barrier()
    for _ in range(300):
        print(letter, letter * 3)
        print(letter * 20_000, file=sys.stderr)
    for _ in range(3):
        print(letter, end="")
        dist.barrier()
        print(letter)
    list(torch.utils.data.DataLoader(Prints(letter), num_workers=1, multiprocessing_context="fork"))
    for _ in range(300):
        print(f"\n{letter}", "after a blank line")
    dist.barrier()
    list(tqdm(range(3), mininterval=0, disable=rank == 1))
    dist.barrier()
    if rank == 0:
        print("unfinished", end="", flush=True)


def lines_of(*options, **settings):
    status, output = run_python("-m", __name__, "prints", *options, **settings)
    assert status == 0, output[-2000:]
    return output.splitlines()  # also at the bar's carriage returns


@pytest.mark.slow
def test_without_the_protection_lines_mix():
    assert any("a" in line and "b" in line for line in lines_of("disable=whole_lines", env=UNBUFFERED)[:1206])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.preloaded
def test_lines_stay_whole_and_a_bar_still_draws(tmp_path, way):
    options = ["label_output=1", *[f"log_dir={tmp_path}"] * (way == "relayed")]
    lines = lines_of(*options, env=UNBUFFERED if way == "unbuffered" else {})
    for rank, letter in enumerate("ab"):
        for text, count in (
            (f"{letter} {letter * 3}", 300),
            (letter * 20_000, 300),
            (letter * 2, 3),
            (" ".join(letter * 4), 200),
            (f"{letter} after a blank line", 300),
        ):
            assert lines.count(f"[rank {rank}] {text}") == count, [line[:60] for line in lines[-30:]]
    assert lines[-1] == "[rank 0] unfinished"
    assert {found[1] for line in lines if (found := re.match(r" *\d+%.* (\d)/3", line))} == set("0123")
    if way == "relayed":
        assert (tmp_path / "rank1.log").read_text().count("[rank 1] b bbb\n") == 300


def is_killed(rank):
    print("loading case17 ...", end="", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.preloaded
def test_flushed_text_outlasts_a_kill(tmp_path, way):
    options, env = [f"log_dir={tmp_path}"] * (way == "relayed"), {"PYTHONUNBUFFERED": "1" * (way == "unbuffered")}
    status, output = run_python("-m", __name__, "is_killed", *options, env=env)
    assert (status, "loading case17 ..." in output) == (1, True), output


def stalls_in_mid_line(rank):
    print("reading case 12: ", end="")
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_under_python_u_an_unfinished_line_outlasts_a_kill():
    status, output = run_python("-m", __name__, "stalls_in_mid_line", env=UNBUFFERED)
    assert (status, "reading case 12: " in output) == (1, True), output


@given(st.lists(st.tuples(st.integers(0, 2), st.text("x\n", max_size=5)), max_size=30))
def test_however_it_is_divided_into_writes_each_line_arrives_whole(writes):
    shown, expected = bytearray(), [b""] * 3
    writers = [LineWriter(shown.extend) for _ in range(3)]
    for rank, text in [*writes, *((rank, "\n") for rank in range(3))]:
        data = text.replace("x", str(rank)).encode()
        assert writers[rank].write(data) == len(data)
        expected[rank] += data
    assert sorted(shown.splitlines()) == sorted(b"".join(expected).splitlines())


def test_a_bar_is_relayed_at_once_and_an_unfinished_line_after_a_moment(capsys):
    relay, start = Relay("stdout", Log(None, 0), keeps_lines=True), time.monotonic()
    relay(b"\r1")
    assert capsys.readouterr().out == "\r1"
    relay(b"\nloading")
    relay.flush_if_due(start + timing.LINE_WAIT)
    assert capsys.readouterr().out == "\n"
    relay.flush_if_due(time.monotonic() + 2 * timing.LINE_WAIT)
    assert capsys.readouterr().out == "loading"


class Logs:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        logging.getLogger("data").info("from a worker %s", "w" * 10_000)
        return 0


def logs(rank):
    logging.info("plain %d", rank)
    logging.debug("hidden")
    logging.getLogger("train").debug("detail %d", rank)
    logging.getLogger("quiet").info("hidden")
    try:
        raise ValueError("bad case")
    except ValueError:
        logging.getLogger("train").exception("caught %d", rank)
    list(torch.utils.data.DataLoader(Logs(), num_workers=1, multiprocessing_context="fork"))
    logging.basicConfig(format="own format %(message)s")  # which stock obeys, since a rank has no handler yet
    logging.warning("configured %d", rank)


def configure_logging():
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    logging.root.addHandler(logging.handlers.RotatingFileHandler("train.log", "w"))
    logging.getLogger("train").setLevel(logging.DEBUG)
    logging.getLogger("quiet").setLevel(logging.ERROR)
    logging.info("from main")


@pytest.mark.preloaded
def test_stock_loses_the_ranks_records(tmp_path):
    status, output = run_python("-m", __name__, "logs", "stock", cwd=tmp_path)
    assert (status, "plain" in output, (tmp_path / "train.log").read_text()) == (0, False, "from main\n"), output


@pytest.mark.preloaded
def test_each_record_reaches_each_of_the_callers_handlers_once(tmp_path):
    status, output = run_python("-m", __name__, "logs", cwd=tmp_path)
    console, file = output.splitlines(), (tmp_path / "train.log").read_text().splitlines()
    assert (status, file[0], "hidden" in output + str(file)) == (0, "from main", False), output
    kinds = {"plain": "INFO root: ", "detail": "DEBUG train: ", "caught": "ERROR train: ", "configured": "own format "}
    for (word, start), rank in itertools.product(kinds.items(), range(2)):
        assert [line for line in console if line.endswith(f"{word} {rank}")] == [f"{start}{word} {rank}"]
        assert file.count(f"{word} {rank}") == 1
    assert file.count("ValueError: bad case") == file.count(f"from a worker {'w' * 10_000}") == 2


def configure_custom_logging():
    def with_run(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.run = "run7"
        return record

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(run)s %(message)s", datefmt="%Y")
    logging.root.handlers[0].formatter.converter = lambda seconds: time.gmtime(0)
    logging.root.addHandler(logging.FileHandler("train.log", "w"))
    logging.root.addFilter(lambda record: "secret" not in record.getMessage())
    logging.setLogRecordFactory(with_run)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # where torch 2.8's gloo prints; the records go to stderr


def logs_to_the_same_file(rank):
    if rank == 0:
        logging.basicConfig(filename="train.log", format="%(message)s")
    for turn in range(2):
        if rank == turn:
            logging.info("secret")
            logging.info("from rank %d", rank)
        dist.barrier()


@pytest.mark.preloaded
def test_the_callers_own_formats_and_filters_hold_and_a_ranks_own_records_are_not_overwritten(tmp_path):
    status, output = run_python("-m", __name__, "logs_to_the_same_file", cwd=tmp_path)
    assert (status, output.splitlines()) == (0, ["1970 run7 from rank 0", "1970 run7 from rank 1"])
    assert (tmp_path / "train.log").read_text().splitlines() == ["secret", "from rank 0", "from rank 1"]


def logs_beside_its_own_handler(rank):
    logging.root.addHandler(own := logging.handlers.BufferingHandler(10))
    (circle := []).append(circle)
    logging.warning("kept", extra={"circle": circle, "shape": [1, 2]})
    return len(own.buffer)


@pytest.mark.preloaded
def test_a_ranks_own_handler_of_the_same_class_and_a_circular_extra_lose_no_record():
    logging.root.addHandler(handler := logging.handlers.BufferingHandler(10))
    try:
        assert safeddp.launch(logs_beside_its_own_handler, nprocs=1) == [1]
    finally:
        logging.root.removeHandler(handler)
    assert [(each.msg, each.circle, each.shape) for each in handler.buffer] == [("kept", "[[...]]", [1, 2])]


if __name__ == "__main__":
    worker, words = globals()[sys.argv[1]], sys.argv[2:]
    {logs: configure_logging, logs_to_the_same_file: configure_custom_logging}.get(worker, lambda: None)()
    if words == ["stock"]:
        torch.multiprocessing.spawn(worker, nprocs=2)
    else:
        given_options = dict(each.split("=") for each in words)
        safeddp.launch(worker, nprocs=2, label_output=bool(given_options.pop("label_output", "")), **given_options)
