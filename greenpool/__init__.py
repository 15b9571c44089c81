"""A connection pool for gevent."""
