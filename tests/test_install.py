"""Real pip, offline, against empty stand-ins that have the version numbers of NVIDIA's container."""

import os
import re
import shlex
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.helpers import ROOT
from tests.manual.examples import example

NVIDIAS = "2.8.0a0+5228986c39.nv25.6"
PUBLISHED = ("torch", "2.14.1"), ("monai", "1.5.2", "torch>=2.4.1"), ("monai", "1.6.2", "torch>=2.8.0")


def metadata(name, version, *needs):
    return "\n".join(
        ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in needs)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("installed", "command", "expected"),
    [
        ([("monai", "1.5.2", "torch>=2.4.1")], "pip install .", []),
        ([], example("clusters", "Work in a container", "sh"), ["monai-1.5.2"]),
    ],
)
def test_pip_keeps_a_containers_torch(tmp_path, installed, command, expected):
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
    pip = shlex.join([sys.executable, "-m", "pip", "--isolated", "--python", f"{tmp_path}/env/bin/python"])
    install = shlex.join(["install", "--dry-run", "--no-index", "--find-links", str(tmp_path), *wanted])
    script = command.replace("install .", install).replace("pip ", f"{pip} ")
    env = {"PIP_CONFIG_FILE": "/dev/null", "PATH": os.defpath}
    output = subprocess.check_output(script, shell=True, text=True, env=env, timeout=100)
    assert (len(wanted), " ".join(re.findall("Would install (.*)", output)).split()) == (2, expected)
