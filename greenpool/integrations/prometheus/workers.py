"""prometheus_client's multiprocess mode, in which each process writes files to one directory."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import (
    GC_COLLECTOR,
    PROCESS_COLLECTOR,
    CollectorRegistry,
    Metric,
    multiprocess,
    values,
)

from greenpool.integrations.prometheus.endpoints import drop_ended_series
from greenpool.wire.private.prometheus_client import GAUGE_FILE, MULTIPROCESS

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def shared_directory() -> Path | None:
    """Return the directory, or ``None`` if the mode is off."""
    path = os.environ.get(VARIABLE, os.environ.get(VARIABLE.lower()))
    if path is None:
        return None
    MULTIPROCESS.require()
    if values.ValueClass is values.MutexValue:
        raise RuntimeError(f"{VARIABLE} must be set before prometheus_client is first imported")
    if not os.path.isdir(path):
        raise ValueError(f"{VARIABLE} is {path!r}, which is not a directory")
    return Path(path).absolute()


def registry_of_all(directory: Path, own: CollectorRegistry) -> CollectorRegistry:
    """Return the sum over the processes, and what the custom collectors in ``own`` say now."""
    _forget_ended_workers(directory)
    summed = multiprocess.MultiProcessCollector(None, str(directory)).collect()  # type: ignore[no-untyped-call]
    for metric in summed:
        drop_ended_series(metric)
    # These describe one process, and would jump about as different workers answered.
    of_one_process = (*PROCESS_COLLECTOR.collect(), *GC_COLLECTOR.collect())
    taken = {metric.name for metric in (*summed, *of_one_process)}
    custom = [metric for metric in own.collect() if metric.name not in taken]
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_Collected([*custom, *summed]))
    return registry


@dataclass(eq=False)
class _Collected:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def _forget_ended_workers(directory: Path) -> None:
    """Their counters stay, and their gauges go."""
    for file in directory.glob(f"{GAUGE_FILE}*.db"):
        pid = file.stem.removeprefix(GAUGE_FILE)
        if pid.isdecimal() and _has_ended(int(pid)):
            try:
                multiprocess.mark_process_dead(pid, str(directory))  # type: ignore[no-untyped-call]
            except FileNotFoundError:  # another worker's scrape came first
                pass


def _has_ended(pid: int) -> bool:
    if os.name != "posix":  # where signal 0 is a real signal
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
