"""Run the quickstart, tests, linters or benchmarks, setting up an environment on first use."""

from __future__ import annotations

import argparse
import configparser
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class Environment:
    """A virtual environment in the checkout, which is made and filled on first use."""

    def __init__(self, name: str, extra: str, *pins: str) -> None:
        folder = ROOT / name
        self.python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes()).hexdigest()[:12]
        stamp = folder / f"installed-{extra}-{digest}"
        if stamp.exists():
            return
        print(f"Installing into {folder} ...", flush=True)
        if not self.python.exists():
            venv.create(folder, with_pip=True)
        checkout = f".[{extra}]" if extra else "."
        if self.run("-m", "pip", "install", "--quiet", "--editable", checkout, *pins):
            sys.exit("The installation failed.")
        stamp.touch()

    def run(self, *args: str) -> int:
        return subprocess.call([self.python, *args], cwd=ROOT)

    def test(self, args: list[str]) -> int:
        """Monkey-patching cannot be undone, so the tests that need it get a process apart."""
        command = [self.python, "-m", "gevent.monkey", "--module", "pytest", "tests/patched", *args]
        with tempfile.TemporaryFile("w+") as output:
            with subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as patched:
                # Tests spend much of their time waiting, so even two cores can carry this many.
                failed = self.run("-m", "pytest", "--numprocesses=3", "--dist=loadfile", *args)
            output.seek(0)
            print(output.read(), end="")
        return failed or patched.returncode


def lowest_versions() -> list[str]:
    """Return a pin for each lower bound in ``setup.cfg``."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = [config["options"]["install_requires"], *config["options.extras_require"].values()]
    bounds = re.findall(r"^([\w.-]+)>=([\w.]+)", "\n".join(lines), re.MULTILINE)
    return sorted({f"{name}=={version}" for name, version in bounds})


def quickstart(args: list[str]) -> int:
    return Environment(".venv", "").run("examples/quickstart.py", *args)


def test(args: list[str]) -> int:
    return Environment(".venv", "test").test(args)


def lowest(args: list[str]) -> int:
    """Test on the lowest declared version of each library, and on the Python that runs this."""
    name = f".venv-lowest-{sys.version_info.major}.{sys.version_info.minor}"
    return Environment(name, "test", *lowest_versions()).test(args)


def lint(args: list[str]) -> int:
    run = Environment(".venv", "lint").run
    return (
        run("-m", "ruff", "check", *args)
        or run("-m", "ruff", "format", "--check")
        or run("-m", "mypy")
    )


def bench(args: list[str]) -> int:
    return Environment(".venv", "bench").run("-m", "benchmarks", *args)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (quickstart, test, lowest, lint, bench)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    sys.exit(tasks[options.task](options.args))
