"""Run the quickstart, tests, linters or benchmarks, setting up ``.venv`` on first use."""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts" if os.name == "nt" else "bin") / "python"


def python(*args: str) -> int:
    return subprocess.call([PYTHON, *args], cwd=ROOT)


def install(extra: str) -> None:
    """Install the checkout with ``extra``, unless that was done for this ``setup.cfg``."""
    digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes()).hexdigest()[:12]
    stamp = VENV / f"installed-{extra}-{digest}"
    if stamp.exists():
        return
    print(f"Installing into {VENV} ...", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    if python("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else "."):
        sys.exit("The installation failed.")
    stamp.touch()


def quickstart(args: list[str]) -> int:
    install("")
    return python("examples/quickstart.py", *args)


def test(args: list[str]) -> int:
    """Monkey-patching cannot be undone, so the tests that need it get a process of their own."""
    install("test")
    with tempfile.TemporaryFile("w+") as output:
        command = [PYTHON, "-m", "gevent.monkey", "--module", "pytest", "tests/patched", *args]
        with subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as patched:
            # Tests spend much of their time waiting, so even two cores can carry this many.
            failed = python("-m", "pytest", "--numprocesses=3", "--dist=loadfile", *args)
        output.seek(0)
        print(output.read(), end="")
    return failed or patched.returncode


def lint(args: list[str]) -> int:
    install("lint")
    return (
        python("-m", "ruff", "check", *args)
        or python("-m", "ruff", "format", "--check")
        or python("-m", "mypy")
    )


def bench(args: list[str]) -> int:
    install("bench")
    return python("-m", "benchmarks", *args)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (quickstart, test, lint, bench)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    sys.exit(tasks[options.task](options.args))
