import os
import pkgutil
import socket
import traceback
from pathlib import Path

import hypothesis
import pytest
from gevent import monkey
from gevent.hub import Hub

from tests.servers import ServerMissing

TESTS = Path(__file__).parent
PATCHED_TESTS = TESTS / "patched"
IS_PATCHED = monkey.is_module_patched("socket")
HOW_TO_PATCH = "tests/patched runs apart: python -m gevent.monkey --module pytest tests/patched"
CA_VARIABLES = {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"}
CA_VARIABLES |= {"SSL_CERT_FILE", "SSL_CERT_DIR"}

pytest_plugins = [
    f"tests.fixtures.{module.name}" for module in pkgutil.iter_modules([str(TESTS / "fixtures")])
]

hypothesis.settings.register_profile(
    "quick", max_examples=50, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "allow_hub_errors: the test lets an exception reach the hub's error handler"
    )
    config.addinivalue_line("markers", "linux: the test needs Linux's TCP options")
    for name in list(os.environ):
        if name in CA_VARIABLES or name.upper().endswith("_PROXY"):
            del os.environ[name]


def pytest_report_header():
    return "gevent: monkey-patched" if IS_PATCHED else f"gevent: not patched; {HOW_TO_PATCH}"


def pytest_ignore_collect(collection_path):
    return True if needs_patching(collection_path) else None


def pytest_collection_modifyitems(items):
    # A file named on the command line is collected whatever pytest_ignore_collect says.
    if any(needs_patching(item.path) for item in items):
        raise pytest.UsageError(HOW_TO_PATCH)
    for item in items:
        if item.get_closest_marker("linux") and not hasattr(socket, "TCP_USER_TIMEOUT"):
            item.add_marker(pytest.mark.skip(reason="needs Linux's TCP"))


def needs_patching(path):
    return not IS_PATCHED and path.is_relative_to(PATCHED_TESTS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    try:
        return (yield)
    except ServerMissing as missing:
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup


def pytest_sessionfinish(session):
    if not session.config.getoption("--no-skips"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats.get("skipped"):
        reporter.write_line("\n--no-skips: the run fails because tests were skipped", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def hub_errors(request):
    """The tracebacks that reached any hub, as text, which keeps no frame alive."""
    errors = []

    def record(hub, context, kind, value, trace):
        if not isinstance(value, BaseException):  # The event loop may report a bare message.
            value = kind(value)
        errors.append("".join(traceback.format_exception(kind, value, trace)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hub, "print_exception", record)
        yield errors
    if errors and not request.node.get_closest_marker("allow_hub_errors"):
        pytest.fail("Unhandled in a greenlet or callback:\n" + "\n".join(errors), pytrace=False)
