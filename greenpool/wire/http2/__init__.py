"""HTTP/2 on one connection.

An ``exchange`` is one borrower's request and reply. It meets the ``session`` in a ``stream``. The
session turns streams into frames through jh2's ``machine``, and ``wire.pump`` moves the bytes.
"""
