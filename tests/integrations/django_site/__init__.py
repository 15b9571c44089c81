"""A small Django project, which ``test_django.py`` runs in interpreters of its own."""

import sys


def set_up(driver, port, **overrides):
    if driver == "psycopg2":
        sys.modules["psycopg"] = None  # Django prefers it whenever it is there.
    import django
    from django.conf import settings

    database = {
        "ENGINE": "greenpool.integrations.django."
        + ("mysql" if driver == "pymysql" else "postgresql"),
        "NAME": "app",
        "USER": "app",
        "HOST": "127.0.0.1",
        "PORT": port,
        "OPTIONS": {"ssl_disabled": True} if driver == "pymysql" else {"sslmode": "disable"},
        "CONN_MAX_AGE": 60,
        "POOL": {"max_size": 3, "borrow_timeout": 10},
        **overrides,
    }
    settings.configure(
        DATABASES={"default": database, "replica": {**database, "TEST": {"MIRROR": "default"}}},
        INSTALLED_APPS=["django.contrib.contenttypes", __name__],
        ROOT_URLCONF=f"{__name__}.urls",
        ALLOWED_HOSTS=["*"],
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
    )
    django.setup()
