import resource
from pathlib import Path

import pytest

import safeddp
from safeddp.patching import protections


def test_the_soft_limit_is_raised_and_the_limits_are_reported():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        with protections.restoring():
            report = safeddp.setup_sharing()
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (512, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (report.open_files_before, report.open_files, report.open_files_hard) == (512, hard, hard)
    assert report.max_map_count == int(Path("/proc/sys/vm/max_map_count").read_text())
    assert report.shm_free_bytes > 0


def test_an_unknown_strategy_is_refused():
    with pytest.raises(safeddp.SafeDDPError, match="auto, file_descriptor, file_system"):
        safeddp.setup_sharing("filesystem")
