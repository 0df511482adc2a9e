"""`show_ranks`."""

import logging
import os
import sys
import warnings

import pytest
from tqdm import tqdm

import safeddp
from tests.helpers import command, failure, write_script

KINDS = {"print": False, "native": False, "info": False, "bar": False, "warning": True, "error": True, "stderr": True}
KINDS["handled"] = True


def talk(rank):
    logging.basicConfig(level=logging.INFO, stream=sys.stdout if rank == 1 else None, force=True)
    print(f"print of {rank}")
    os.write(1, f"native of {rank}\n".encode())
    logging.info("info of %d", rank)
    list(tqdm(range(1), desc=f"bar of {rank}"))
    warnings.warn(f"warning of {rank}", stacklevel=1)
    logging.error("error of %d", rank)
    own, printing = logging.Logger("own"), logging.Handler()
    printing.emit = lambda record: tqdm.write(record.getMessage())
    own.addHandler(printing)
    own.error("handled of %d", rank)
    print(f"stderr of {rank}", file=sys.stderr)


def heard(text, rank):
    return {kind: f"{kind} of {rank}" in text for kind in KINDS}


@pytest.mark.preloaded
def test_other_ranks_show_only_warnings_and_errors_and_their_logs_stay_whole(capfd, tmp_path):
    safeddp.launch(talk, nprocs=3, show_ranks=[0], log_dir=tmp_path)
    shown = "".join(capfd.readouterr())
    assert [heard(shown, rank) for rank in range(3)] == [dict.fromkeys(KINDS, True), KINDS, KINDS]
    assert all(all(heard((tmp_path / f"rank{rank}.log").read_text(), rank).values()) for rank in range(3))


@pytest.mark.preloaded
def test_the_flag(tmp_path):
    script = write_script(tmp_path, f"import safeddp; from {__name__} import talk; talk(safeddp.context().rank)")
    status, shown = command("run", "--nprocs", 2, "--show-ranks", "1", script)
    assert (status, heard(shown, 0), all(heard(shown, 1).values())) == (0, KINDS, True), shown


def test_init_gives_the_output_back(capfd):
    with pytest.warns(UserWarning, match="hides all 1 ranks"), safeddp.init(show_ranks=1):
        os.write(1, b"inside")
    os.write(1, b"outside")
    assert capfd.readouterr().out == "outside"
    assert "show_ranks must be a rank or a list" in failure(safeddp.init, show_ranks="0")
