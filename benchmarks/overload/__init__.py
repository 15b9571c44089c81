"""Goodput under overload, on real sockets."""
