"""Django database backends. Set ``ENGINE`` to this package's ``postgresql`` or ``mysql``."""

from greenpool.integrations import needs

with needs("Django", extra="django"):
    import django  # type: ignore[import-untyped]  # noqa: F401
