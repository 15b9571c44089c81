"""urllib3's private names."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames

#: The fields of a blank response that are not shared with its copies.
_MADE_AFRESH = ("headers", "_decoded_buffer")


def _responses() -> Iterator[Entry]:
    from urllib3 import HTTPHeaderDict, HTTPResponse, response

    blank = HTTPResponse(preload_content=False)
    yield response, "BytesQueueBuffer"
    yield blank, "_fp _original_response _body _request_url _sock_shutdown _fp_bytes_read"
    yield blank, "_decoder _decoded_buffer _init_decoder _decode _flush_decoder"
    yield blank, "_init_length _error_catcher"
    if (layout := vars(HTTPHeaderDict({"A": "b"}))) != {"_container": {"a": ["A", "b"]}}:
        yield f"HTTPHeaderDict keeps its fields as {layout}"
    for name, value in vars(blank).items():
        if name not in _MADE_AFRESH and not isinstance(value, (type(None), int, float, str, bytes)):
            yield f"HTTPResponse.{name} would be shared between responses"


def _decoders() -> Iterator[Entry]:
    from urllib3 import HTTPResponse, response

    for name in HTTPResponse.CONTENT_DECODERS:
        yield response._get_decoder(name), "_obj has_unconsumed_tail"


def _pools() -> Iterator[Entry]:
    from urllib3 import HTTPSConnectionPool, PoolManager, Timeout

    yield HTTPSConnectionPool, "_get_conn _put_conn _new_conn _make_request _get_timeout"
    yield HTTPSConnectionPool, "_prepare_proxy _raise_timeout"
    yield PoolManager, "_new_pool"
    yield PoolManager().pools, "_container"
    yield Timeout(), "_start_connect"


def _connections() -> Iterator[Entry]:
    from urllib3 import HTTPResponse, connection

    idle = connection.HTTPConnection("localhost")
    yield idle, "_new_conn _tunnel_host _tunnel_port _response_options _http_vsn"
    yield idle, "_HTTPConnection__response"
    if vars(idle).get("_HTTPConnection__state") != "Idle":
        yield "http.client keeps a connection's state in another way"
    yield connection.connection, "_set_socket_options"  # type: ignore[attr-defined]
    yield HTTPResponse(), "_connection _original_response"
    yield connection, "_ssl_wrap_socket_and_match_hostname ssl_wrap_socket create_urllib3_context"


#: For ``integrations/urllib3``.
POOLS = PrivateNames("urllib3", _pools)
CONNECTIONS = PrivateNames("urllib3", _connections)
#: For ``wire/urllib3_reply.py``.
RESPONSES = PrivateNames("urllib3", _responses)
#: For ``wire/decoding.py``.
DECODERS = PrivateNames("urllib3", _decoders)
