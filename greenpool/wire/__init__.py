"""Bytes on one connection. Nothing here knows about pools."""
