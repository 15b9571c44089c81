"""The pooled PostGIS backend, over psycopg or psycopg2."""
