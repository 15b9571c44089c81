"""Turning ``params``, ``data``, ``json`` and ``files`` into bytes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

from urllib3 import encode_multipart_formdata
from urllib3.fields import RequestField, guess_content_type
from urllib3.util.request import body_to_chunks

from greenpool.makers.http_base import BLOCK_SIZE, as_bytes
from greenpool.wire.messages import field_line

_to_json = json.JSONEncoder(allow_nan=False).encode


class Upload:
    """A body that is read while it is sent: a file, or an iterable of bytes or text."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._start: int | None = None
        self._touched = False
        #: In bytes, if it can be known in advance.
        self.length: int | None = None
        #: What the source raised. It is the caller's own error, and is passed on unchanged.
        self.failure: BaseException | None = None
        if not hasattr(source, "read"):
            return
        try:
            self._start = start = source.tell()
            source.seek(0, os.SEEK_END)
            end = source.tell()
            source.seek(start)
        except (AttributeError, OSError, ValueError):  # a pipe, or a socket
            self._start = None
            return
        # Text changes size when encoded, and files such as those in /proc claim to be empty.
        if isinstance(source.read(0), bytes) and (end > start or not source.read(1)):
            self.length = max(end - start, 0)
        source.seek(start)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        self._touched = True
        try:
            yield from as_bytes(body_to_chunks(self._source, "POST", BLOCK_SIZE).chunks or ())
        except Exception as error:
            self.failure = error
            raise

    def rewind(self) -> bool:
        """Make ready to be sent again. False: what was read of it is gone."""
        if self._touched and self._start is not None:
            self._source.seek(self._start)
            return True
        return not self._touched or isinstance(self._source, (list, tuple, bytearray, memoryview))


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
    if isinstance(data, str):
        return data.encode(), None
    if _is_form(data):
        return encode_form(data).encode(), "application/x-www-form-urlencoded" if data else None
    upload = Upload(data)
    if isinstance(data, (bytes, bytearray, memoryview)):
        upload.length = memoryview(data).nbytes
    elif not (hasattr(data, "read") or isinstance(data, Iterable)):
        raise TypeError(
            f"data must be bytes, text, a form, a file or an iterable, not {type(data)}"
        )
    return upload, None


def encode_form(form: Any) -> str:
    """Encode a query or a form. A list repeats its name, and ``None`` is left out."""
    return urlencode(_flatten(form))


def _is_form(data: Any) -> bool:
    if isinstance(data, (list, tuple)):
        return all(isinstance(item, (list, tuple)) for item in data)
    return isinstance(data, Mapping)


def _flatten(form: Any) -> list[tuple[Any, Any]]:
    pairs = []
    for name, value in form.items() if hasattr(form, "items") else form:
        if isinstance(value, (str, bytes, int)) or not isinstance(value, Iterable):
            if value is not None:
                pairs.append((name, value))
        elif isinstance(value, Mapping):
            raise TypeError(f"{name!r} holds a mapping, which a form cannot: use json")
        else:
            pairs += [(name, item) for item in value if item is not None]
    return pairs


def _multipart(data: Any, files: Any) -> tuple[bytes, str]:
    if not _is_form(data):
        raise ValueError("with files, data must be a form")
    parts = [_part(name, None, value) for name, value in _flatten(data)]
    for name, file in files.items() if hasattr(files, "items") else files:
        if isinstance(file, (tuple, list)):
            parts.append(_part(name, *file))
        elif file is not None:
            path = getattr(file, "name", None)
            parts.append(
                _part(name, os.path.basename(path) if isinstance(path, str) else name, file)
            )
    return encode_multipart_formdata(parts)


def _part(
    name: str,
    filename: str | None,
    content: Any,
    content_type: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> RequestField:
    if hasattr(content, "read"):
        content = content.read()
    elif filename and isinstance(content, os.PathLike):
        raise TypeError(f"file {name!r} is a path: open it, in binary mode")
    if not isinstance(content, (str, bytes, bytearray, memoryview)):
        content = str(content)
    for header in {"Content-Type": content_type or "", **(headers or {})}.items():
        field_line(*header)  # urllib3 would write a line break as it is
    part = RequestField(name, content, filename, headers)
    part.make_multipart(content_type=content_type or (filename and guess_content_type(filename)))
    return part
