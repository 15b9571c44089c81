"""The Flask app of the end-to-end benchmark. Its one view uses Redis, PostgreSQL and an upstream.

``POOLS`` chooses between the libraries' own pools (``stock``), greenpool's in their place
(``drop-in``), and the same with greenpool's ``Client`` for the upstream (``client``).
"""

import itertools
import os

import redis
import requests
from flask import Flask
from sqlalchemy import create_engine, text

POOLS, REDIS, POSTGRES, UPSTREAM = map(os.getenv, ("POOLS", "REDIS", "POSTGRES", "UPSTREAM"))
PRODUCTS = int(os.environ["PRODUCTS"])
DATABASE_CONNECTIONS = 20

if POOLS == "stock":
    cache = redis.Redis.from_url(REDIS)
    engine = create_engine(POSTGRES, pool_size=DATABASE_CONNECTIONS, max_overflow=0)
    upstream = requests.Session()
    upstream.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=100))
else:
    import greenpool
    from greenpool.http import Client
    from greenpool.integrations.redis import ConnectionPool
    from greenpool.integrations.sqlalchemy import GreenPool

    greenpool.patch_urllib3()
    cache = redis.Redis(connection_pool=ConnectionPool.from_url(REDIS))
    engine = create_engine(POSTGRES, poolclass=GreenPool, pool_size=DATABASE_CONNECTIONS)
    upstream = Client() if POOLS == "client" else requests.Session()

app = Flask(__name__)
numbers = itertools.count()
find_product = text("SELECT name FROM products WHERE id = :id")


@app.get("/")
def product_page():
    """Read a session, count the visit, look a product up, and ask another service its price."""
    number = next(numbers)
    product = number * 7919 % PRODUCTS
    user = cache.get(f"session:{product}")
    visits = cache.incr(f"visits:{product}")
    with engine.connect() as connection:
        name = connection.scalar(find_product, {"id": product})
    path = f"/echo-uri/prices/{product}?visit={number}"
    price = upstream.get(UPSTREAM + path, headers={"X-Request-Id": str(number)}, timeout=10)
    if (user, name, price.text) != (b"user %d" % product, f"product {product}", path):
        raise AssertionError("a wrong reply")
    return {"name": name, "visits": visits, "price": price.text}
