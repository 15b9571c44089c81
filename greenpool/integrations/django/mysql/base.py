"""What Django loads for ``ENGINE = "greenpool.integrations.django.mysql"``.

Django's backend is written for mysqlclient, which waits in C: one slow query would stop every
greenlet, and no timeout could end it. PyMySQL takes its place, even if mysqlclient is installed.
"""

import sys
from functools import cached_property
from typing import Any

from django.core.exceptions import ImproperlyConfigured  # type: ignore[import-untyped]

from greenpool.integrations import needs
from greenpool.integrations.django.databases import databases
from greenpool.integrations.django.release import ReleasingWrapper, SessionChanges

with needs("PyMySQL", extra="pymysql"):
    import pymysql  # type: ignore[import-untyped]

if sys.modules.setdefault("MySQLdb", pymysql) is not pymysql:
    raise ImproperlyConfigured(
        "mysqlclient has been imported, and it blocks gevent's event loop. Call"
        " pymysql.install_as_MySQLdb() at the top of your settings, or uninstall mysqlclient."
    )

from django.db.backends.mysql import base  # type: ignore[import-untyped]


class DatabaseWrapper(ReleasingWrapper, base.DatabaseWrapper):  # type: ignore[misc]
    shared_facts = ("mysql_server_data",)
    session_changes = SessionChanges(
        "set|use|lock|flush|begin|start|xa|prepare|execute|handler|call|do",
        *("temporary", "get_lock", "sql_calc_found_rows", "last_insert_id", "@"),
    )

    @cached_property
    def mysql_server_data(self) -> Any:
        """Django would query the server for this once in every greenlet."""
        known = self.pooled and databases.find(self).facts.get("mysql_server_data")
        return known or super().mysql_server_data
