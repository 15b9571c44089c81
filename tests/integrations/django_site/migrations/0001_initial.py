from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Note",
            [
                ("id", models.AutoField(primary_key=True)),
                ("text", models.CharField(max_length=50, unique=True)),
                ("written", models.DateTimeField(auto_now_add=True)),
                ("attachment", models.BinaryField(default=b"")),
                ("tags", models.JSONField(default=list)),
            ],
        ),
    )
