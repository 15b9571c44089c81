"""A whole Django site: its settings and its URLs."""

from django.http import HttpResponse
from django.urls import path

from benchmarks.threads.views import view

ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = __name__
SECRET_KEY = "only for this benchmark"

urlpatterns = [path("", lambda request: HttpResponse(view()))]
