import re

import pytest

from tests.support import ROOT, run_python


@pytest.mark.parametrize("driver", ["psycopg", "pymysql"], indirect=True)
def test_the_outage_example_fails_while_silent_and_recovers(driver):
    scheme = "mysql" if driver.is_mysql else "postgresql"
    output = run_python(
        (ROOT / "examples" / "database_outage.py").read_text(),
        f"{scheme}://app@127.0.0.1:{driver.server.port}/app",
        *("--outage=1", "--read-timeout=0.6"),
    )
    assert re.search(r"^healed .*\d+ ok", output, re.M), output
    assert re.search(r"OperationalError|ConnectTimeout", output), output
    assert "Service was back" in output
