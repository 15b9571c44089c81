"""``auth`` as a function, and requests' auth objects."""

import hashlib
import io

import pytest
import requests

from greenpool.http import InvalidRequest
from tests.http.support import redirect, reply

BODIES = [
    {},
    {"data": {"a": "1 é"}},
    {"json": {"a": 1}},
    {"data": lambda: io.BytesIO(b"a file")},
]


def sign(request):
    request.headers["X-Signed"] = f"{request.method} {request.path_url} {request.resend_count}"
    return request


def made(options):
    return {name: value() if callable(value) else value for name, value in options.items()}


def test_each_request_within_the_origin_is_signed_afresh(new_client, server, serve):
    other = serve()
    server.answer(redirect("/b", 303), reply(status=503), redirect(other.url))
    new_client(server.url, auth=sign, retries=1).post("/a")
    signatures = [request.headers["x-signed"] for request in server.requests]
    assert signatures == ["POST /a 0", "GET /b 1", "GET /b 2"]
    new_client(server.url, auth=sign).get(other.url)
    assert ["x-signed" in request.headers for request in other.requests] == [False, False]


def test_a_calls_auth_replaces_the_clients_of_either_kind(new_client, server):
    new_client(server.url, auth=sign).get("/", auth=("me", "pw"))
    new_client(server.url, auth=("me", "pw")).get("/", auth=sign)
    found = [{"Authorization", "X-Signed"} & set(request.headers) for request in server.requests]
    assert found == [{"Authorization"}, {"X-Signed"}]


@pytest.mark.parametrize("options", BODIES)
@pytest.mark.parametrize("place", ["AUTH_HEADER", "QUERY"])
def test_oauth1_signs_as_it_does_for_requests(client, app, site, options, place):
    oauth = pytest.importorskip("requests_oauthlib")
    auth = oauth.OAuth1("k", "s", "t", "u", nonce="1", timestamp="1", signature_type=place)
    client.post("/app?q=x y", auth=auth, **made(options))
    theirs = requests.Request("POST", f"{site}/app?q=x y", auth=auth, **made(options)).prepare()
    assert app.last.target == theirs.path_url
    assert app.last.headers.get("authorization", "").encode() == theirs.headers.get(
        "authorization", b""
    )
    assert bool(app.last.body) == bool(options)


def test_oauth2_adds_its_token(new_client, front):
    oauth = pytest.importorskip("requests_oauthlib")
    auth = oauth.OAuth2(token={"access_token": "t", "token_type": "Bearer"})
    response = new_client(front.https_url, auth=auth).post("/upload", io.BytesIO(b"abc"))
    assert (response.request.headers["authorization"], response.text) == ("Bearer t", "3")


@pytest.mark.parametrize("options", [*BODIES, {"files": {"f": b"x" * 300_000}}])
def test_aws_signs_as_it_does_for_requests(direct, server, options):
    aws = pytest.importorskip("requests_aws4auth")
    auth = aws.AWS4Auth("id", "secret", "eu-west-1", "s3")
    direct.put("/bucket/a b?x=1", auth=auth, **made(options))
    got = server.last
    assert got.headers["x-amz-content-sha256"] == hashlib.sha256(got.body).hexdigest()
    signed = {name: got.headers.get(name) for name in ("content-type", "x-amz-date")}
    headers = {name: value for name, value in signed.items() if value}
    theirs = requests.Request("PUT", server.url + got.target, headers, data=got.body, auth=auth)
    assert got.headers["authorization"] == theirs.prepare().headers["authorization"]


def test_an_auth_that_cannot_work_is_refused_before_anything_is_sent(direct, server):
    with pytest.raises(InvalidRequest, match="Digest"):
        direct.get("/", auth=requests.auth.HTTPDigestAuth("me", "pw"))
    with pytest.raises(InvalidRequest, match="auth read the body"):
        direct.put("/", iter([b"once"]), auth=lambda request: request.body.read() and request)
    with pytest.raises(TypeError, match="must return the request"):
        direct.get("/", auth=lambda request: "Bearer x")
    assert server.requests == []
