"""prometheus_client's private names."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from greenpool.wire.private import Entry, PrivateNames

#: The name of the file that holds one process's gauges, up to its process id.
GAUGE_FILE = "gauge_livesum_"


def _multiprocess() -> Iterator[Entry]:
    from prometheus_client import multiprocess, values

    yield values, "ValueClass MutexValue"
    with TemporaryDirectory() as directory:
        file = Path(directory, f"{GAUGE_FILE}1.db")
        file.touch()
        multiprocess.mark_process_dead(1, directory)  # type: ignore[no-untyped-call]
        if file.exists():
            yield f"a process's gauges are not kept in {file.name}"


#: For ``integrations/prometheus/workers.py``.
MULTIPROCESS = PrivateNames("prometheus-client", _multiprocess)
