"""HTTP/2 on one connection.

An ``exchange`` is one borrower's request and reply. It meets the ``session`` in a ``flow``. The
session turns flows into frames through jh2's ``machine``, and the ``pump`` moves the bytes.
"""
