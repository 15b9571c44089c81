"""One module per suite, each with a docstring and a ``run()`` that yields rows."""
