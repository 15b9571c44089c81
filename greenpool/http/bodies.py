"""Turning ``params``, ``data``, ``json`` and ``files`` into bytes."""

import json
import os
import weakref
from array import array
from collections import deque
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MappingView, Set, Sized
from contextlib import ExitStack, suppress
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any
from urllib.parse import quote_plus

from urllib3.fields import RequestField, guess_content_type
from urllib3.filepost import choose_boundary

from greenpool.http.errors import InvalidRequest
from greenpool.wire.framing import BLOCK_SIZE, pieces_of
from greenpool.wire.messages import field_line
from greenpool.wire.waiting import Turn

SPENT = "the body is a stream that was read already, so it cannot be sent again"

_BYTES_OR_TEXT = (str, bytes, bytearray, memoryview)
_IN_MEMORY = (bytes, bytearray, memoryview, array, list, tuple, deque, Set, MappingView)
_FORM = "application/x-www-form-urlencoded"
_to_json = json.JSONEncoder(allow_nan=False).encode


class Upload:
    """A body that is read while it is sent: a file, or an iterable of bytes or text."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._touched = False
        self._rewinds = 0
        #: Where a file that can be read again begins.
        self._start = _position(source)
        #: In bytes, if it can be known in advance.
        self.length = _length(source, self._start)
        #: What the source raised. It is the caller's own error, and is passed on unchanged.
        self.failure: BaseException | None = None

    def __iter__(self) -> Iterator[bytes | memoryview]:
        if not self.rewind():
            raise InvalidRequest(SPENT)
        self._touched = True
        rewinds = self._rewinds
        try:
            for piece in self._read():
                if self._rewinds == rewinds:
                    yield piece
                if self._rewinds != rewinds:  # the file is no longer where this reading left it
                    raise InvalidRequest(
                        "a file cannot be sent by two requests at once", "", "send"
                    )
        except Exception as error:
            self.failure = error
            raise

    def read(self) -> bytes:
        """Return the whole body. May yield."""
        return b"".join(map(bytes, self))

    def rewind(self) -> bool:
        """Make ready to be sent again. False: what was read of it is gone."""
        if self._touched and self._start is not None:
            self._rewinds += 1
            self._source.seek(self._start)
            self._touched = False
        return not self._touched or isinstance(self._source, _IN_MEMORY)

    def _read(self) -> Iterator[bytes | memoryview]:
        return pieces_of(self._source, self.length)


def _position(source: Any) -> int | None:
    if not hasattr(source, "read"):
        return None
    try:
        start: int = source.tell()
        source.seek(0, os.SEEK_END)
        source.seek(start)
    except AttributeError, OSError, ValueError:  # a pipe, or a socket
        return None
    return start


def _length(source: Any, start: int | None) -> int | None:
    if start is not None:
        return _file_length(source, start)
    if isinstance(source, _IN_MEMORY):  # whose ``len`` counts items, not bytes
        return sum(map(len, pieces_of(source)))
    # As in requests, an object can state its size, and 0 means that it does not know.
    length = len(source) if isinstance(source, Sized) else getattr(source, "len", None)
    if type(length) is not int or not length:
        return None
    with suppress(AttributeError, OSError, ValueError):
        length -= source.tell()
    return max(length, 0)


def _file_length(file: Any, start: int) -> int | None:
    length: int | None
    if isinstance(file.read(0), str):  # text changes size when it is encoded
        length = sum(len(text.encode()) for text in iter(partial(file.read, BLOCK_SIZE), ""))
    else:
        file.seek(0, os.SEEK_END)
        length = max(file.tell() - start, 0)
        file.seek(start)
        if not length and file.read(1):  # files such as those in /proc claim to be empty
            length = None
    file.seek(start)
    return length


class _Multipart(Upload):
    """A form whose large parts are sent from where they are, with no copy made."""

    def __init__(self, parts: list[bytes | Upload]) -> None:
        super().__init__(())
        self._parts = parts
        self.length = sum(len(p) if isinstance(p, bytes) else p.length or 0 for p in parts)

    def rewind(self) -> bool:
        return all(isinstance(part, bytes) or part.rewind() for part in self._parts)

    def _read(self) -> Iterator[bytes | memoryview]:
        for part in self._parts:
            yield from (part,) if isinstance(part, bytes) else part


def encode_body(data: Any, json: Any, files: Any) -> tuple[bytes | Upload | None, str | None]:
    """Return the body, and the content type that it implies."""
    if files or json is not None:
        if json is not None and (files or data):
            raise ValueError("json cannot be combined with data or files")
        if json is not None:
            return _to_json(json).encode(), "application/json"
        return _multipart(data or (), files)
    if data is None or type(data) is bytes:
        return data, None
    return as_body(data), _FORM if _is_form(data) and data else None


def as_body(data: Any) -> bytes | Upload | None:
    """Return what ``data`` sends."""
    if data is None or type(data) is bytes or isinstance(data, Upload):
        return data
    if isinstance(data, str):
        return data.encode()
    if _is_form(data):
        return encode_form(data).encode()
    if isinstance(data, (list, tuple)):
        if not all(isinstance(item, _BYTES_OR_TEXT) for item in data):
            raise TypeError("a list in data must hold pairs, bytes or text: use json")
    elif not (hasattr(data, "read") or isinstance(data, Iterable)):
        raise TypeError(
            f"data must be bytes, text, a form, a file or an iterable, not {type(data)}"
        )
    return Upload(data)


def encode_form(form: Any) -> str:
    """Encode a query or a form. A list repeats its name, and ``None`` is left out."""
    return "&".join([f"{_quoted(name)}={_quoted(value)}" for name, value in _flatten(form)])


def _quoted(value: Any) -> str:
    if isinstance(value, bytes):
        return quote_plus(value)
    text = value if isinstance(value, str) else str(value)
    return text if type(text) is str and text.isalnum() and text.isascii() else quote_plus(text)


def _is_form(data: Any) -> bool:
    if isinstance(data, (list, tuple)):
        return all(isinstance(item, (list, tuple)) for item in data)
    return isinstance(data, (Mapping, ItemsView))


def _flatten(form: Any) -> list[tuple[Any, Any]]:
    pairs = []
    for name, value in form.items() if hasattr(form, "items") else map(_pair, form):
        if isinstance(value, (str, bytes, int)) or not isinstance(value, Iterable):
            if value is not None:
                pairs.append((name, value))
        elif isinstance(value, Mapping):
            raise TypeError(f"{name!r} holds a mapping, which a form cannot: use json")
        else:
            pairs += _flatten((name, item) for item in value)
    return pairs


def _pair(pair: Any) -> Any:
    if isinstance(pair, (str, bytes)):  # "id" would be read as i=d
        raise TypeError("a query or a form must hold (name, value) pairs, not text")
    return pair


def _multipart(data: Any, files: Any) -> tuple[bytes | Upload, str]:
    if not _is_form(data):
        raise ValueError("with files, data must be a form")
    if hasattr(files, "read") or (isinstance(files, (list, tuple)) and not _is_form(files)):
        raise TypeError("each of files needs a field name, as in files={'name': file}")
    parts = [_part(name, None, value) for name, value in _flatten(data)]
    for name, file in files.items() if hasattr(files, "items") else files:
        if isinstance(file, (tuple, list)):
            if not 2 <= len(file) <= 4 or hasattr(file[0], "read"):
                raise ValueError(
                    f"file {name!r} must be (filename, content), then perhaps a type and headers"
                )
            if file[1] is not None:
                parts.append(_part(name, *file))
        elif file is not None:
            path = getattr(file, "name", None)
            parts.append(
                _part(name, os.path.basename(path) if isinstance(path, str) else name, file)
            )
    boundary = choose_boundary()
    runs: list[bytes | Upload] = []
    small: list[bytes] = []
    for head, content in parts:
        small.append(f"--{boundary}\r\n{head}".encode())
        if isinstance(content, Upload) or len(content) > BLOCK_SIZE:
            runs += (b"".join(small), content)
            small = [b"\r\n"]
        else:
            small += (content, b"\r\n")
    last = b"".join([*small, f"--{boundary}--\r\n".encode()])
    body = _Multipart([*runs, last]) if runs else last
    return body, f"multipart/form-data; boundary={boundary}"


def _part(
    name: Any,
    filename: str | None,
    content: Any,
    content_type: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> tuple[str, bytes | Upload]:
    """Return one part's headers and its content."""
    if hasattr(content, "read"):
        content = _file_content(content)
    elif filename and isinstance(content, os.PathLike):
        raise TypeError(f"file {name!r} is a path: open it, in binary mode")
    if isinstance(content, (bytearray, memoryview)):
        content = bytes(content)
    elif not isinstance(content, (bytes, Upload)):
        content = (content if isinstance(content, str) else str(content)).encode()
    for header in {"Content-Type": content_type or "", **(headers or {})}.items():
        field_line(*header)  # urllib3 would write a line break as it is
    filename = None if filename is None else os.fsdecode(filename)
    name = name.decode() if isinstance(name, bytes) else str(name)
    fields = dict(headers or {})
    for key in [key for key in fields if key.lower() == "content-type"]:
        given = fields.pop(key)
        content_type = content_type or given
    part = RequestField(name, b"", filename, fields)
    part.make_multipart(content_type=content_type or (filename and guess_content_type(filename)))
    return part.render_headers(), content


def _file_content(file: Any) -> bytes | str | Upload:
    """Return a small file's content, or a stream of known length. May yield.

    One that cannot be measured is first copied to a temporary file, since many servers take a
    form that comes in chunks for an empty one.
    """
    upload = Upload(file)
    if upload.length is None:
        with ExitStack() as stack:
            spool, turn = stack.enter_context(SpooledTemporaryFile(BLOCK_SIZE)), Turn()
            for piece in pieces_of(file):
                spool.write(piece)
                turn.share()
            spool.seek(0)
            file, upload = spool, Upload(spool)
            weakref.finalize(upload, stack.pop_all().close)
    return upload if (upload.length or 0) > BLOCK_SIZE else file.read()


def multipart_line(given: str, implied: str) -> str:
    """The caller may choose another kind of multipart, but only the real boundary will do."""
    kind, *parameters = given.partition(":")[2].strip().split(";")
    if not kind.lower().startswith("multipart/"):
        return f"Content-Type: {implied}\r\n"
    kept = [each for each in parameters if not each.strip().lower().startswith("boundary=")]
    return f"Content-Type: {';'.join([kind, *kept, implied.partition(';')[2]])}\r\n"
