"""Setting up on the wrong Mac or with the wrong Python. The scripts run in a copy, among stand-in programs."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """
case "$*" in
  *version_info*) exit {old} ;;
  *machine*) echo {machine} ;;
  "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$TOOLS"/{{pip,mlx-mlm}} .venv/bin ;;
  *pytest*) echo "$PYTHONPATH" ;;
esac
"""


class Mac:
    def __init__(self, root):
        self.checkout, self.tools = root / "my clone", root / "my tools"
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        (self.checkout / "mlx_mlm").mkdir()
        (self.checkout / "mlx_mlm/__init__.py").touch()
        (self.checkout / "pyproject.toml").touch()
        self.tools.mkdir()
        for name in ("bash", "cat", "cksum", "cmp", "cp", "dirname", "find", "mkdir", "rm", "sort"):
            (self.tools / name).symlink_to(shutil.which(name))
        self.program("uname", 'if [ "$1" = -m ]; then echo "${MACHINE:-arm64}"; else echo "${SYSTEM:-Darwin}"; fi')
        self.program("sw_vers", 'echo "${MACOS:-14.0}"')
        self.program("sysctl", 'echo "${SILICON:-1}"')
        self.program("pip", 'echo "pip $*"; exit "${PIP_STATUS:-0}"')
        self.program("mlx-mlm", 'echo "mlx-mlm $*"; exit "${DEMO_STATUS:-0}"')
        self.python("python3")

    def program(self, name, text):
        (self.tools / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (self.tools / name).chmod(0o755)

    def python(self, name, machine="arm64", old=0):
        self.program(name, PYTHON.format(machine=machine, old=old))

    def run(self, script="quickstart", **variables):
        environment = {"PATH": str(self.tools), "TOOLS": str(self.tools), **variables}
        return subprocess.run([self.checkout / "scripts" / script], env=environment, capture_output=True, text=True)


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


@pytest.mark.parametrize(
    ("python", "variables", "message"),
    [
        ({}, {"MACOS": "13.6.1"}, "has macOS 13.6.1, and MLX needs macOS 14"),
        ({"machine": "x86_64"}, {}, "my tools/python3 is an Intel (x86_64) Python"),
        ({"machine": "x86_64"}, {"MACHINE": "x86_64"}, "This terminal runs under Rosetta"),
        ({"machine": "x86_64"}, {"MACHINE": "x86_64", "SILICON": "0"}, "has an Intel processor"),
        ({"old": 1}, {}, "needs Python 3.10"),
        ({}, {"PIP_STATUS": "1"}, "Installing"),
    ],
)
def test_a_setup_that_cannot_work_says_why_and_leaves_no_environment(mac, python, variables, message):
    mac.python("python3", **python)
    done = mac.run(**variables)
    assert done.returncode == 1 and message in done.stderr
    assert not (mac.checkout / ".venv").exists()


def test_an_intel_python_is_passed_over_for_a_later_or_a_named_one(mac):
    mac.python("python3", "x86_64")
    mac.python("mine")
    assert mac.run(PYTHON=str(mac.tools / "mine")).returncode == 0
    shutil.rmtree(mac.checkout / ".venv")
    mac.python("python3.12")
    assert mac.run().returncode == 0
    assert "arm64" in (mac.checkout / ".venv/bin/python").read_text()


def test_an_environment_that_worked_or_was_there_before_is_never_removed(mac):
    assert mac.run(DEMO_STATUS="3").returncode == 3
    assert mac.run("test", PIP_STATUS="1").returncode == 1
    mac.python("python3", "x86_64")
    shutil.copy(mac.tools / "python3", mac.checkout / ".venv/bin/python")
    assert ".venv/bin/python is an Intel" in mac.run().stderr
    assert (mac.checkout / ".venv/bin/pip").exists()


def test_a_mac_gets_a_copy_that_follows_the_sources(mac):
    installed = "pip install --quiet .\nmlx-mlm demo\n"
    assert [mac.run().stdout for _ in range(2)] == [installed, "mlx-mlm demo\n"]
    (mac.checkout / "mlx_mlm/__init__.py").write_text("# pulled\n")
    assert mac.run().stdout == installed


@pytest.mark.parametrize(("system", "flag"), [("Darwin", ""), ("Linux", "--editable ")])
def test_the_tests_import_the_checkout(mac, system, flag):
    assert mac.run("test", SYSTEM=system).stdout == f"pip install --quiet {flag}.[test]\n{mac.checkout}\n"


@pytest.mark.parametrize(
    ("machine", "version", "call", "message"),
    [
        ("x86_64", "15.1", "mlx_mlm.cli.main(['doctor'])", "Error: This is an Intel (x86_64) Python"),
        ("arm64", "13.6", "mlx_mlm.train", "mlx_mlm.common.errors.MlxMlmError: This Mac has macOS 13.6"),
        ("arm64", "14.0", "mlx_mlm.train", "ModuleNotFoundError"),
    ],
)
def test_a_failed_import_of_mlx_names_the_cause_where_there_is_one(machine, version, call, message):
    program = f"""
import platform, sys, mlx_mlm.cli
platform.system, platform.machine, platform.mac_ver = lambda: "Darwin", lambda: "{machine}", lambda: ("{version}",)
sys.modules["mlx.core"] = None
{call}
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PATH": ""}, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].startswith(message), done.stderr


def test_the_build_refuses_an_old_macos_but_not_one_that_hides_its_version(monkeypatch):
    interface = SimpleNamespace(BuildHookInterface=SimpleNamespace)  # hatchling is there only during a build
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", interface)
    hook = runpy.run_path(str(ROOT / "scripts/build_hook.py"))["CheckPlatform"](root=ROOT)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("10.16",))
    hook.initialize("standard", {})
    monkeypatch.setattr(platform, "mac_ver", lambda: ("12.7",))
    with pytest.raises(SystemExit, match=r"cannot be installed\. This Mac has macOS 12\.7"):
        hook.initialize("standard", {})
