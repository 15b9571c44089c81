from flask import Flask

from benchmarks.threads.views import view

app = Flask(__name__)
app.get("/")(view)
