"""The pooled PostgreSQL backend, over psycopg or psycopg2."""
