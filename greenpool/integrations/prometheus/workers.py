"""prometheus_client's multiprocess mode, in which each process writes files to one directory."""

from __future__ import annotations

import os
from pathlib import Path

from prometheus_client import CollectorRegistry, multiprocess, values

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def shared_directory() -> Path | None:
    """Return the directory, or ``None`` if the mode is off."""
    path = os.environ.get(VARIABLE, os.environ.get(VARIABLE.lower()))
    if path is None:
        return None
    if values.ValueClass is values.MutexValue:
        raise RuntimeError(f"{VARIABLE} must be set before prometheus_client is first imported")
    if not os.path.isdir(path):
        raise ValueError(f"{VARIABLE} is {path!r}, which is not a directory")
    return Path(path).absolute()


def registry_of_all(directory: Path) -> CollectorRegistry:
    """Return the sum of every process's counters, and of the living ones' gauges."""
    for file in directory.glob("gauge_livesum_*.db"):
        pid = file.stem.removeprefix("gauge_livesum_")
        if pid.isdecimal() and _has_ended(int(pid)):
            try:
                multiprocess.mark_process_dead(pid, str(directory))  # type: ignore[no-untyped-call]
            except FileNotFoundError:  # another worker's scrape came first
                pass
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(directory))  # type: ignore[no-untyped-call]
    return registry


def _has_ended(pid: int) -> bool:
    if os.name != "posix":  # where signal 0 is a real signal
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
