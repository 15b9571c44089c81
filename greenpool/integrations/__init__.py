"""Thin adapters for other libraries. Each but urllib3's needs the extra of the same name."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(library: str, *, extra: str) -> Iterator[None]:
    """Wrap the imports of an optional ``library``, so that its absence says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This part of greenpool needs {library}: run `pip install {library}`,"
            f" or install greenpool with its [{extra}] extra",
            name=error.name,
        ) from error
