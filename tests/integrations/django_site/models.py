from django.db import models


class Note(models.Model):
    text = models.CharField(max_length=50, unique=True)
    written = models.DateTimeField(auto_now_add=True)
    attachment = models.BinaryField(default=b"")
    tags = models.JSONField(default=list)
