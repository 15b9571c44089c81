"""A long soak over TLS through a faulty network, which watches descriptors and memory too."""

import argparse
import logging
import os
import random
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import gevent

from greenpool import makers
from greenpool.testing import FaultProxy, Sample, Soak
from greenpool.testing.targets import exchange, get
from greenpool.wire.tls import TLSSettings
from tests.servers import Certificates, Nginx, Redis
from tests.support import open_descriptors

CONNECT_TIMEOUT = 1.0
READ_TIMEOUT = 2.0
PERIODS = 10
#: The most that resident memory may grow over the second half, and Python's blocks once warm.
TOLERANCE = 0.05

FAULTS = {
    "delay": lambda proxy: proxy.delay(0.02),
    "late handshake": lambda proxy: (proxy.reset(), proxy.delay(CONNECT_TIMEOUT * 0.6)),
    "silence": FaultProxy.silence,
    "reset": FaultProxy.reset,
    "refuse": FaultProxy.refuse,
    "outage": lambda proxy: (proxy.refuse(), proxy.reset()),
}


@dataclass
class Period:
    """A tenth of the soak: its extremes, and the totals at its end."""

    last: Sample
    descriptors: int = 0
    megabytes: float = 0.0
    #: A leak raises this floor. Resident memory also keeps the mark of every burst.
    blocks: int = sys.maxsize


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def misbehave(proxy: FaultProxy, rng: random.Random, injected: Counter[str]) -> None:
    while True:
        gevent.sleep(rng.uniform(3, 6))
        name = rng.choice(list(FAULTS))
        injected[name] += 1
        FAULTS[name](proxy)
        gevent.sleep(rng.uniform(0.5, 2))
        proxy.heal()


def target(name: str, certs: Certificates):
    """Return a server, the name of its TLS port, a scheme, a maker and a checked exchange."""
    if name == "socket":
        context = TLSSettings(certs.ca).context()
        maker = makers.SocketMaker(ssl_context=context, read_timeout=READ_TIMEOUT)
        return Redis(certs), "tls_port", "tls", maker, lambda raw: exchange("ECHO {id}\r\n", raw)
    kind = makers.Urllib3Maker if name == "http1" else makers.Http2Maker
    maker = kind(verify=certs.ca, read_timeout=READ_TIMEOUT)
    return Nginx(certs), "https_port", "https", maker, lambda raw: get("/echo-uri/{id}", raw)


def run(name: str, duration: float, seed: int, certs: Certificates) -> bool:
    server, port, scheme, maker, use = target(name, certs)
    periods: dict[int, Period] = {}
    injected: Counter[str] = Counter()

    def watch(sample: Sample) -> None:
        number = min(int(sample.time / duration * PERIODS), PERIODS - 1)
        period = periods.setdefault(number, Period(sample))
        period.last = sample
        period.descriptors = max(period.descriptors, open_descriptors())
        period.megabytes = max(period.megabytes, resident_megabytes())
        period.blocks = min(period.blocks, sys.getallocatedblocks())

    with server:
        before = open_descriptors()
        with FaultProxy(server.host, getattr(server, port)) as proxy:
            soak = Soak(
                maker,
                f"{scheme}://{proxy.host}:{proxy.port}",
                use=use,
                max_size=20,
                connect_timeout=CONNECT_TIMEOUT,
                max_lifetime=20,
                options={"borrow_timeout": 5, "connect_grace": 3},
                borrowers=1000,
                start_jitter=1,
                pause=0.4,
                pause_jitter=0.8,
                duration=duration,
                kill_rate=0.02,
                discard_rate=0.002,
                seed=seed,
            )
            network = gevent.spawn(misbehave, proxy, random.Random(seed), injected)
            report = soak.run(watch)
            network.kill()
        after = open_descriptors()

    print(report, "\n\nFaults:", ", ".join(f"{count} {name}" for name, count in injected.items()))
    print("\n| Until (s) | Borrows | Errors | Violations | Descriptors | MB | Python blocks |")
    print("|---|---|---|---|---|---|---|")
    for period in periods.values():
        last = period.last
        print(
            f"| {last.time:.0f} | {last.borrows:,} | {last.errors:,} | {last.violations:,}"
            f" | {period.descriptors} | {period.megabytes:.1f} | {period.blocks:,} |"
        )
    tenths = list(periods.values())
    warm, middle, end = tenths[1], tenths[len(tenths) // 2 - 1], tenths[-1]
    resident, blocks = end.megabytes / middle.megabytes - 1, end.blocks / warm.blocks - 1
    print(f"\nDescriptors: {before} before, {after} after. The peaks include the proxy's.")
    print(f"Peak memory: {resident:+.1%} over the second half.")
    print(f"Fewest Python blocks: {blocks:+.1%} from the second tenth to the last.")
    return report.ok and after <= before and max(resident, blocks) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("maker", nargs="?", default="socket", choices=["socket", "http1", "http2"])
    parser.add_argument("--duration", type=float, default=600, help="seconds (600)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 10 <= options.duration <= 86_400:
        parser.error("--duration must be between 10 seconds and a day")
    logging.basicConfig(level=logging.ERROR)
    with Certificates() as certs:
        if not run(options.maker, options.duration, options.seed, certs):
            sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
