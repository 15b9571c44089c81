"""``python -m greenpool soak``."""

import argparse
import json
import logging
import os
import pkgutil
import random
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from greenpool.core.options import Options
from greenpool.testing.report import Report, Sample
from greenpool.testing.soak import Soak
from greenpool.testing.targets import MOCKS, mock_maker, real_target

PASSED, VIOLATED, INCONCLUSIVE, INTERRUPTED = 0, 1, 3, 130  # argparse takes 2

EPILOG = "\n".join(
    [
        "mocks:",
        *(f"  {name:<11}{text}" for name, text in MOCKS.items()),
        "\nexit status: 0 passed, 1 a violation, 2 bad usage, 3 no loan completed, 130 Ctrl-C",
    ]
)

_SETTINGS = {
    "max_size": "connections in the pool",
    "connect_timeout": "limit on one connect",
    "max_lifetime": "age at which a connection expires",
    "borrowers": "greenlets that borrow",
    "start_jitter": "longest delay before a borrower starts",
    "hold": "time that each loan is held",
    "hold_jitter": "most that is added to it",
    "pause": "time between a borrower's loans",
    "pause_jitter": "most that is added to it",
    "duration": "length of the soak; inf runs until Ctrl-C",
    "kill_rate": "chance that a kill or a timeout is aimed at a loan",
    "discard_rate": "chance that a loan is discarded",
}
#: A mock needs no time to connect, and with short lives it shows more in a short run.
_MOCK_DEFAULTS = {"connect_timeout": 0.2, "max_lifetime": 2.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", default="keepalive", help="a mock's name, or a URI (keepalive)")
    add("--maker", metavar="MODULE:NAME", help="your own maker, maker class or Connection class")
    add("--use", metavar="MODULE:NAME", help="a function to call with each loan's raw connection")
    add("--send", metavar="TEXT", help=r"a request for each socket loan, such as 'ECHO {id}\r\n'")
    add("--ca", metavar="FILE", help="the certificate authorities to trust")
    add("--multiplexed", action="store_true", help="share connections: mocks, or HTTP/2")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", metavar="FILE", type=Path, help="draw the timeline, as .png, .svg or .pdf")
    add("--verbose", action="store_true", help="show the pool's log")
    add = parser.add_argument_group("settings (times are in seconds)").add_argument
    for name, text in _SETTINGS.items():
        default = getattr(Soak, name)
        mock = f"; for mocks {_MOCK_DEFAULTS[name]:g}" if name in _MOCK_DEFAULTS else ""
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=type(default), metavar="N", help=f"{text} ({default:g}{mock})")
    patience = Options().borrow_timeout
    text = f"limit on one borrow ({patience:g})"
    add("--borrow-timeout", type=float, metavar="N", default=patience, help=text)
    add("--rate", type=float, metavar="N", help="calls a second, in place of --borrowers")
    add("--deadline", type=float, metavar="N", help="time after which a caller gives up its call")
    add("--tell-deadline", action="store_true", help="pass the deadline to borrow()")
    add("--seed", type=int, metavar="N", help="seed of the random choices (a random one)")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Run the soak, print its report, and return the exit status."""
    try:
        soak = _build(arguments)
        draw = _plotter(arguments.plot) if arguments.plot else None
    except (ValueError, TypeError, OSError) as error:
        parser.error(str(error))
    logging.basicConfig(level=logging.DEBUG if arguments.verbose else logging.ERROR)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        soak.stop()

    def show(sample: Sample) -> None:
        print(f"\r{_progress(sample, soak.duration)}\x1b[K", end="", file=sys.stderr, flush=True)

    # A KeyboardInterrupt could land in the middle of the audit's bookkeeping.
    previous = signal.signal(signal.SIGINT, stop)
    interactive = sys.stderr.isatty() and not arguments.verbose
    try:
        report = soak.run(show if interactive else None)
    finally:
        signal.signal(signal.SIGINT, previous)
        if interactive:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    print(json.dumps({"ok": report.ok, **asdict(report)}) if arguments.json else report, flush=True)
    if draw is not None:
        draw(report)
    if report.violations:
        return VIOLATED
    if report.stopped_early:
        return INTERRUPTED
    return PASSED if report.ok else INCONCLUSIVE


def _build(arguments: argparse.Namespace) -> Soak:
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    uri, multiplexed = arguments.target, arguments.multiplexed
    use = None
    if (arguments.maker or uri in MOCKS) and (arguments.send or arguments.ca):
        raise ValueError("--send and --ca need a real URI, and no --maker")
    if arguments.send and arguments.use:
        raise ValueError("give --send or --use, not both")
    if arguments.maker:
        maker = _load("--maker", arguments.maker)
        if isinstance(maker, type) and hasattr(maker, "make_connection"):
            maker = maker()
    elif uri in MOCKS:
        given = _MOCK_DEFAULTS | given
        maker, uri = mock_maker(uri, given["connect_timeout"], multiplexed, seed), f"mock://{uri}"
    else:
        maker, use = real_target(uri, arguments.ca, arguments.send, multiplexed)
    return Soak(
        maker,
        uri,
        use=_load("--use", arguments.use) if arguments.use else use,
        multiplexed=multiplexed,
        options={"borrow_timeout": arguments.borrow_timeout},
        rate=arguments.rate,
        deadline=arguments.deadline,
        tell_deadline=arguments.tell_deadline,
        seed=seed,
        **given,
    )


def _load(flag: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{flag}: cannot load {name!r}: {error}") from error


def _plotter(path: Path) -> Callable[[Report], None]:
    """Find out now, and not after a long soak, whether its plot can be written."""
    try:
        from greenpool.testing.plot import FORMATS, plot
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib, greenpool's plot extra: {error}") from error
    if path.suffix[1:].lower() not in FORMATS:
        raise ValueError(f"--plot: {path} must end in one of {', '.join(FORMATS)}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--plot: cannot write {path}")
    return lambda report: plot(report, path)


def _progress(sample: Sample, duration: float) -> str:
    done = round(min(sample.time / duration, 1) * 20)
    line = (
        f"[{'#' * done:-<20}] {sample.time:.0f}/{duration:g} s  {sample.borrows:,} borrows"
        f"  {sample.errors:,} errors  {sample.violations:,} violations"
        f"  size {sample.size}  waiting {sample.waiting}"
    )
    return line[: shutil.get_terminal_size().columns - 1]
