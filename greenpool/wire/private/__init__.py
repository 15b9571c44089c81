"""The private names that greenpool uses from other libraries, with one module for each library.

A new release may rename any of them. So each is listed here and checked before its first use, and
a test checks every list against what is installed.
"""

import warnings
from collections.abc import Callable, Iterable

#: An object and the attributes that it must have, apart by spaces. Or a mismatch, in words.
type Entry = tuple[object, str] | str


class UnsupportedLibrary(RuntimeError):
    """An installed library differs from the releases that greenpool knows."""


class PrivateNames:
    """What some of greenpool needs from ``library``.

    ``entries`` is called once, at the first check. It imports the library and gives the entries.
    No method yields.
    """

    def __init__(self, library: str, entries: Callable[[], Iterable[Entry]]) -> None:
        self.library = library
        self._entries = entries
        self._mismatches: list[str] | None = None
        self._warned = False

    def mismatches(self) -> list[str]:
        """Return each way in which the installed library differs from the list."""
        if self._mismatches is None:
            found: list[str] = []
            try:
                for entry in self._entries():
                    found += [entry] if isinstance(entry, str) else _missing(*entry)
            except (AttributeError, ImportError, TypeError) as error:
                found.append(str(error))
            self._mismatches = found
        return self._mismatches

    def require(self) -> None:
        """Raise :class:`UnsupportedLibrary` if there is a mismatch."""
        if self.mismatches():
            raise UnsupportedLibrary(self._complaint())

    def match_or_warn(self, consequence: str) -> bool:
        """Say whether all is as listed. If not, warn once, ending with ``consequence``."""
        if self.mismatches() and not self._warned:
            self._warned = True
            warnings.warn(f"{self._complaint()} {consequence}", RuntimeWarning, stacklevel=2)
        return not self._mismatches

    def _complaint(self) -> str:
        return (
            f"greenpool does not support this release of {self.library}: "
            f"{'; '.join(self.mismatches())}. Upgrade greenpool, or use an older {self.library}."
        )


def _missing(owner: object, names: str) -> list[str]:
    shown = getattr(owner, "__name__", type(owner).__name__)
    return [f"{shown} has no {name}" for name in names.split() if not hasattr(owner, name)]
