from django.http import HttpResponse
from django.urls import path

from tests.integrations.django_site.models import Note

urlpatterns = [path("", lambda request: HttpResponse(str(Note.objects.count())))]
