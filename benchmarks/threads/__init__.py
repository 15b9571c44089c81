"""Native threads: development servers, and busy threads that share a pool."""
