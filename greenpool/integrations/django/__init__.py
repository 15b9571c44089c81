"""Django backends: ``ENGINE`` is this package's ``postgresql``, ``postgis`` or ``mysql``."""

from greenpool.integrations import needs

with needs("Django", extra="django"):
    import django  # type: ignore[import-untyped]  # noqa: F401
