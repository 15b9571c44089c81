"""Content encodings. These tests also fail if urllib3 changes the private names that are used."""

import gzip
import math
import zlib
from compression import zstd
from types import SimpleNamespace

import brotli
import pytest

from greenpool.wire.decoding import decoded
from greenpool.wire.errors import BadReply

TEXT = b"The quick brown fox. " * 20
ENCODERS = [
    ("gzip", gzip.compress),
    ("X-Gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data)[2:-4]),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", zstd.compress),
    ("deflate, identity, gzip", lambda data: gzip.compress(zlib.compress(data))),
]
each_encoding = pytest.mark.parametrize(("name", "encode"), ENCODERS)


def pieces_of(name, *pieces):
    return list(decoded(pieces, [name], SimpleNamespace(deadline=math.inf)))


def decode(name, *pieces):
    return b"".join(pieces_of(name, *pieces))


@each_encoding
def test_any_split_decodes_alike(name, encode):
    data = encode(TEXT)
    assert {decode(name, data[:cut], data[cut:]) for cut in range(len(data))} == {TEXT}
    assert decode(name, *(bytes([byte]) for byte in data)) == TEXT


@each_encoding
def test_any_truncation_is_an_error(name, encode):
    data = encode(TEXT)
    for end in range(1, len(data)):
        with pytest.raises(BadReply):
            decode(name, data[:end])


@each_encoding
@pytest.mark.parametrize("size", [0, 1 << 20, (8 << 20) + 1])
def test_output_comes_in_bounded_steps(name, encode, size):
    pieces = pieces_of(name, encode(bytes(size)))
    assert sum(map(len, pieces)) == size
    assert all(len(piece) <= 2 << 20 for piece in pieces)


@pytest.mark.parametrize(("name", "encode"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_every_member_is_decoded_and_checked(name, encode):
    data = encode(b"one") + encode(b"two")
    assert {decode(name, data[:cut], data[cut:]) for cut in range(len(data))} == {b"onetwo"}
    with pytest.raises(BadReply, match="cut short"):
        decode(name, data[:-1])


@pytest.mark.parametrize(("name", "encode"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_a_flood_of_tiny_members_is_decoded_in_short_steps(name, encode):
    pieces = pieces_of(name, encode(b"x") * 20_000)
    assert b"".join(pieces) == b"x" * 20_000
    assert max(map(len, pieces)) < 2000


def test_junk_after_gzip_is_judged_alike_in_any_split():
    data = gzip.compress(TEXT)
    assert decode("gzip", data + b"\0\x1f") == decode("gzip", data, b"\0", b"\x1f") == TEXT
    for pieces in ([data + b"\x1f\0"], [data + b"\x1f", b"\0"]):
        with pytest.raises(BadReply):
            decode("gzip", *pieces)


def test_a_wrong_checksum_is_an_error():
    data = gzip.compress(TEXT)
    with pytest.raises(BadReply, match="not valid gzip"):
        decode("gzip", data, data[:-8] + bytes(8))


def test_an_unknown_encoding_leaves_the_body_as_it_came():
    assert decode("gzip, rot13", b"as it came") == b"as it came"


def test_layers_are_limited():
    with pytest.raises(BadReply, match="6 times over"):
        decode(",".join(["gzip"] * 6), b"")
