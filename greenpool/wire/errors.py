"""How an HTTP exchange can fail, besides ``OSError``.

They derive from ``http.client``'s errors, so that urllib3 treats them as it does its own.
"""

from http.client import HTTPException, RemoteDisconnected


class BadReply(HTTPException):
    """The reply broke the protocol, or was cut short."""


class TooLarge(HTTPException):
    """The reply passed a limit."""


class NoReply(RemoteDisconnected):
    """The connection ended before any of the reply came. The server may have acted."""


class Unprocessed(NoReply):
    """The server certainly did not act on the request, so it can be sent again.

    ``routine`` means that the connection did serve others, and was only making way for another.
    """

    routine = False
