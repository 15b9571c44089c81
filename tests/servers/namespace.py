"""What a test needs to drop packets in a network of its own."""

import subprocess

from tests.servers.process import ServerMissing, find_program


def namespace_programs():
    """Return the paths of ``unshare``, ``ip`` and ``nft``, having checked that they work here."""
    packages = {"unshare": "util-linux", "ip": "iproute2", "nft": "nftables"}
    unshare, _, nft = programs = [find_program(*item) for item in packages.items()]
    trial = subprocess.run([unshare, "-rn", nft, "add table inet trial"], capture_output=True)
    if trial.returncode:
        raise ServerMissing(f"no network namespace with nftables: {trial.stderr.decode().strip()}")
    return programs
