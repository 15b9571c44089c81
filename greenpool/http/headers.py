"""The headers of requests and of responses."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, Self, overload

from urllib3 import HTTPHeaderDict

from greenpool.wire.messages import Reply, field_line, split_fields, token

#: A value of ``None`` takes a header away.
type HeaderValues = Mapping[str, Any] | Iterable[tuple[str, Any]]
#: Each header's text as it is sent, by its name in lower case.
type Lines = dict[str, str]


@lru_cache(maxsize=1024)
def _key(name: str | bytes) -> str:
    return token(name).lower()


def merge(lines: Lines, headers: HeaderValues) -> None:
    """Check ``headers`` and put them in ``lines``. In a list of pairs, a name may repeat."""
    if type(headers) is dict:
        for name, value in headers.items():
            if value is None:
                lines.pop(_key(name), None)
            else:
                lines[_key(name)] = field_line(name, value)
    elif isinstance(headers, Headers):
        lines.update(headers.lines)
    elif isinstance(headers, (str, bytes)):
        raise TypeError("headers must be a mapping or a list of pairs, not text")
    else:
        seen: set[str] = set()
        for name, value in headers.items() if hasattr(headers, "items") else headers:
            key = _key(name)
            if value is None:
                lines.pop(key, None)
            else:
                lines[key] = (lines.get(key, "") if key in seen else "") + field_line(name, value)
            seen.add(key)


class Headers(MutableMapping[str, str]):
    """Headers to send: a case-insensitive mapping that checks each one as it is set."""

    __slots__ = ("lines",)

    def __init__(self, *layers: HeaderValues) -> None:
        self.lines: Lines = {}
        for headers in layers:
            self._merge(headers)

    def getlist(self, name: str) -> list[str]:
        """Return each value of a header that may be repeated."""
        return [value for _, value in split_fields(self.lines.get(name.lower(), ""))]

    def copy(self) -> Self:
        twin = type(self)()
        twin.lines = self.lines.copy()
        return twin

    __copy__ = copy

    def __getitem__(self, name: str) -> str:
        if name not in self:
            raise KeyError(name)
        return ", ".join(self.getlist(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.lower() in self.lines

    def __setitem__(self, name: str, value: str | bytes | None) -> None:
        self._merge({name: value})

    def __delitem__(self, name: str) -> None:
        del self.lines[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter([line.partition(":")[0] for line in self.lines.copy().values()])

    def __len__(self) -> int:
        return len(self.lines)

    def __repr__(self) -> str:
        return f"<Headers {', '.join(self)}>"  # the values may be secret

    def _merge(self, headers: HeaderValues) -> None:
        merge(self.lines, headers)


class DefaultHeaders(Headers):
    """The headers that a client sends with every call."""

    __slots__ = ()

    def _merge(self, headers: HeaderValues) -> None:
        lines = self.lines.copy()
        merge(lines, headers)
        for name in ("content-length", "transfer-encoding"):
            if name in lines:
                raise ValueError(f"{name} belongs to one request, and cannot be a default")
        self.lines = lines


class ResponseHeaders(MutableMapping[str, str]):
    """A reply's headers, case-insensitive. Repeats are joined by commas.

    Most programs read one or two, so a name is searched for in the reply's text, and the whole is
    parsed only for those who go through it.
    """

    __slots__ = ("_parsed", "_reply")

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._parsed: HTTPHeaderDict | None = None

    def getlist(self, name: str) -> list[str]:
        """Return each value of a header that may be repeated."""
        if self._parsed is None:
            return self._reply.values(name.lower())
        return self._parsed.getlist(name)

    @overload
    def get(self, name: str, /) -> str | None: ...
    @overload
    def get[T](self, name: str, /, default: str | T) -> str | T: ...
    def get(self, name: str, /, default: Any = None) -> Any:
        if self._parsed is not None:
            return self._parsed.get(name, default)
        value = self._reply.value(name.lower())
        return default if value is None else value

    def items(self) -> ItemsView[str, str]:
        """Return the names and values, with a repeated header's values apart."""
        return self._whole().items()  # type: ignore[return-value]

    def copy(self) -> HTTPHeaderDict:
        return self._whole().copy()

    __copy__ = copy

    def __getitem__(self, name: str) -> str:
        if self._parsed is not None:
            return self._parsed[name]
        value = self._reply.value(name.lower())
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None

    def __setitem__(self, name: str, value: str) -> None:
        self._replace(name, field_line(name, value))

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._replace(name, "")

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __eq__(self, other: object) -> bool:
        return self._whole() == other

    def __repr__(self) -> str:
        return repr(dict(self))

    def _whole(self) -> HTTPHeaderDict:
        if self._parsed is None:
            self._parsed = HTTPHeaderDict(self._reply.fields())
        return self._parsed

    def _replace(self, name: str, line: str) -> None:
        """Change the reply itself, so that redirects and ``encoding`` see the change too."""
        reply, key = self._reply, name.lower()
        kept = "".join(f"{n}: {value}\r\n" for n, value in reply.fields() if n.lower() != key)
        start = reply.head.partition("\r\n")[0]
        reply.head = f"{start}\r\n{kept}{line}\r\n"
        reply.lowered = reply.head.lower()
        self._parsed = None
