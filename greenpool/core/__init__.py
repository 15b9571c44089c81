"""The pool itself. It knows nothing of sockets or protocols.

Bookkeeping never yields, so it needs no lock on one hub and no kill can land inside it. The few
functions that may yield say so, and leave every invariant true before they do.
"""
