"""Splitting URLs."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3.util import parse_url

from greenpool.wire.origins import encode_target, split_url


@pytest.mark.parametrize(
    ("url", "key", "target"),
    [
        ("HTTP://API.Test:80", "http://api.test", "/"),
        ("https://api.test:443?a=1#b", "https://api.test", "/?a=1"),
        (" https://api.test:80/a ", "https://api.test:80", "/a"),
        ("http://[::1]:8080/a", "http://[::1]:8080", "/a"),
        ("http://my_service.:/", "http://my_service.", "/"),
        ("http://bücher.test/ü", "http://xn--bcher-kva.test", "/%C3%BC"),
        ("http://me:p@ss@api.test/a@b", "http://api.test", "/a@b"),
        ("http://api.test\\@other.test/", "http://api.test", "/%5C@other.test/"),
        ("http://api.test#@other.test/", "http://api.test", "/"),
    ],
)
def test_an_origin_has_one_spelling(url, key, target):
    origin, found = split_url(url)
    assert (origin.key, found) == (key, target)
    assert origin.host_field == f"Host: {key.partition('//')[2]}\r\n"


@pytest.mark.parametrize(
    "url",
    ["me:secret@a.test", "http://me:secret@", "http://me:secret@a b", "http://me:secret/x@a.test"],
)
def test_an_error_never_repeats_a_password(url):
    with pytest.raises(ValueError, match="URL") as caught:
        split_url(url)
    assert "secret" not in str(caught.value)


@given(st.text(st.sampled_from("/.?#%2aF \t\\é@[\x7f\ud800")))
def test_any_target_becomes_safe_to_send_and_then_stays_as_it_is(text):
    target = encode_target(f"/{text}")
    assert re.fullmatch(r"/[!-\"$-~]*", target)
    assert encode_target(target) == target


@given(st.text(st.sampled_from("/?a+ \t\\é€@[|\x7f\ud800")))
def test_a_target_is_quoted_as_urllib3_quotes_it(text):
    assert encode_target(f"/{text}") == parse_url(f"http://a.test/{text}".rstrip(" ")).request_uri
