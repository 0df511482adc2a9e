"""Real pip, offline, against empty stand-ins that have the version numbers of NVIDIA's container."""

import re
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.helpers import ROOT

NVIDIAS = "2.8.0a0+5228986c39.nv25.6"
PUBLISHED = ("torch", "2.14.1"), ("monai", "1.5.2", "torch>=2.4.1"), ("monai", "1.6.2", "torch>=2.8.0")


def metadata(name, version, *needs):
    return "\n".join(
        ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in needs)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("installed", "pins", "expected"),
    [
        ([("monai", "1.5.2", "torch>=2.4.1")], [], []),
        ([], [f"torch=={NVIDIAS}"], ["monai-1.5.2"]),  # the docs' line for a container with no MONAI
    ],
)
def test_pip_keeps_a_containers_torch(tmp_path, installed, pins, expected):
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    for name, version, *needs in [("torch", NVIDIAS), *installed]:
        (folder := site / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(metadata(name, version, *needs))
    for name, version, *needs in PUBLISHED:
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata(name, version, *needs))
            wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    line = re.search(r"^dependencies = .*", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[0]
    wanted = re.findall(r'"((?:torch|monai)\b[^"]*)"', line)
    command = [
        sys.executable,
        "-m",
        "pip",
        "--isolated",
        "--python",
        tmp_path / "env/bin/python",
        "install",
        "--dry-run",
    ]
    command += ["--no-index", "--find-links", tmp_path, *wanted, *pins]
    output = subprocess.check_output(command, text=True, env={"PIP_CONFIG_FILE": "/dev/null"}, timeout=100)
    assert (len(wanted), " ".join(re.findall("Would install (.*)", output)).split()) == (2, expected)
