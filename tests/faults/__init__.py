"""Faults on real sockets. Each test runs once for every entry of ``protocols.PROTOCOLS``."""
