"""What Django loads for ``ENGINE = "greenpool.integrations.django.postgis"``."""

from django.contrib.gis.db.backends.postgis import base  # type: ignore[import-untyped]

from greenpool.integrations.django.postgresql.base import PooledPostgreSQL


class DatabaseWrapper(PooledPostgreSQL, base.DatabaseWrapper):  # type: ignore[misc]
    def prepare_database(self) -> None:
        self.ensure_connection()
        self.pin()  # Django goes on to use the driver's connection
        super().prepare_database()
        if self.pooled:  # if that made the extension, no other connection knows its types
            self.uri_pool.retire_all()
