"""A client's default headers, and merging a call's own into them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any

from greenpool.wire.messages import field_line, split_fields, token

#: A value of ``None`` takes a default header away.
HeaderValues = Mapping[str, Any] | Iterable[tuple[str, Any]]
#: Each header's text as it is sent, by its name in lower case.
Lines = dict[str, str]


def merge(lines: Lines, headers: HeaderValues) -> None:
    """Check ``headers`` and put them in ``lines``. In a list of pairs, a name may repeat."""
    if isinstance(headers, (str, bytes)):
        raise TypeError("headers must be a mapping or a list of pairs, not text")
    seen: set[str] = set()
    for name, value in headers.items() if hasattr(headers, "items") else headers:
        key = token(name).lower()
        if value is None:
            lines.pop(key, None)
            seen.discard(key)
        elif key in seen:
            lines[key] += field_line(name, value)
        else:
            lines[key] = field_line(name, value)
            seen.add(key)


class DefaultHeaders(MutableMapping[str, str]):
    """A case-insensitive mapping that keeps its headers ready to send."""

    def __init__(self, *layers: HeaderValues) -> None:
        #: Replaced on each change and never altered, so calls in flight can share it.
        self.lines: Lines = {}
        self.text = ""
        for headers in layers:
            self._merge(headers)

    def __getitem__(self, name: str) -> str:
        return ", ".join(value for _, value in split_fields(self.lines[name.lower()]))

    def __setitem__(self, name: str, value: str | None) -> None:
        self._merge({name: value})

    def __delitem__(self, name: str) -> None:
        if name.lower() not in self.lines:
            raise KeyError(name)
        self._merge({name: None})

    def __iter__(self) -> Iterator[str]:
        return (line.partition(":")[0] for line in self.lines.values())

    def __len__(self) -> int:
        return len(self.lines)

    def copy(self) -> DefaultHeaders:
        return copy(self)

    def __repr__(self) -> str:
        return f"<DefaultHeaders {', '.join(self)}>"  # the values may be secret

    def _merge(self, headers: HeaderValues) -> None:
        lines = self.lines.copy()
        merge(lines, headers)
        for name in ("content-length", "transfer-encoding"):
            if name in lines:
                raise ValueError(f"{name} belongs to one request, and cannot be a default")
        self.lines, self.text = lines, "".join(lines.values())
