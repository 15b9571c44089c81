"""Spreading an origin's calls over its endpoints, and keeping them from the sick ones."""

from greenpool.balancing.endpoint import EndpointHealth

__all__ = ["EndpointHealth"]
