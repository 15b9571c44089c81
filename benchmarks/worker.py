"""The process that runs one suite: ``python -m benchmarks.worker SUITE SETTINGS OUTPUT``."""

import dataclasses
import importlib
import json
import sys

from gevent import monkey


def main(suite: str, settings: str, output: str) -> None:
    if not suite.endswith("_unpatched"):
        monkey.patch_all()
    from benchmarks import harness

    vars(harness.settings).update(json.loads(settings))
    # A line at a time, so that a suite that fails still reports what it had measured.
    with open(output, "w", buffering=1) as lines:
        for row in importlib.import_module(f"benchmarks.suites.{suite}").run():
            if row is not None:
                print(json.dumps(dataclasses.asdict(row)), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
