import pytest

import greenpool


@pytest.fixture
def patch():
    with greenpool.patch_urllib3() as installed:
        yield installed


@pytest.fixture(autouse=True)
def _leave_no_patch():
    yield
    greenpool.patch_urllib3().undo()
