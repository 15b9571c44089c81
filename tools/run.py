"""Run the quickstart, tests, linters or benchmarks, setting up an environment on first use."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class Environment:
    """A virtual environment in the checkout, which is made and filled on first use."""

    def __init__(self, extra: str) -> None:
        folder = ROOT / ".venv"
        self.python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes()).hexdigest()[:12]
        stamp = folder / f"installed-{extra}-{digest}"
        if stamp.exists():
            return
        print(f"Installing into {folder} ...", flush=True)
        if not self.python.exists():
            venv.create(folder, with_pip=True)
        checkout = f".[{extra}]" if extra else "."
        if self.run("-m", "pip", "install", "--quiet", "--editable", checkout):
            sys.exit(f"The installation failed. If an older Python made {folder}, delete it.")
        stamp.touch()

    def run(self, *args: str) -> int:
        return subprocess.call([self.python, *args], cwd=ROOT)

    def test(self, args: list[str]) -> int:
        """Monkey-patching cannot be undone, so the tests that need it get a process apart."""
        # Many tests start a process. Each would compile the package where bytecode is not saved.
        self.run("-m", "compileall", "-q", "greenpool", "tests")
        command = [self.python, "-m", "gevent.monkey", "--module", "pytest", "tests/patched", *args]
        with tempfile.TemporaryFile("w+") as output:
            with subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as patched:
                # Tests spend much of their time waiting, so even two cores can carry this many.
                failed = self.run("-m", "pytest", "--numprocesses=3", "--dist=loadfile", *args)
            output.seek(0)
            print(output.read(), end="")
        return failed or patched.returncode


def quickstart(args: list[str]) -> int:
    return Environment("").run("examples/quickstart.py", *args)


def test(args: list[str]) -> int:
    return Environment("test").test(args)


def lint(args: list[str]) -> int:
    run = Environment("lint").run
    return (
        run("-m", "ruff", "check", *args)
        or run("-m", "ruff", "format", "--check")
        or run("-m", "mypy")
    )


def bench(args: list[str]) -> int:
    return Environment("bench").run("-m", "benchmarks", *args)


if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036 - nothing has checked it before this script runs
        sys.exit(f"greenpool needs Python 3.15 or later, and this is {sys.version.split()[0]}.")
    tasks = {task.__name__: task for task in (quickstart, test, lint, bench)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    sys.exit(tasks[options.task](options.args))
