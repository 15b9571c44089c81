"""The pool itself. It knows nothing of sockets or protocols.

All bookkeeping is done under one lock, ``locking.lock``, and never yields, so no kill and no other
thread can land inside it. The few functions that may yield say so. They do not hold the lock when
they do, and they leave every invariant true first.
"""
