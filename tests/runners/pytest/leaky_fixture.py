"""A leak that is no test's."""

import pytest
from verbs import open_device


@pytest.fixture(scope="session")
def never_closed():
    return open_device()


def test_is_innocent(never_closed):
    assert never_closed
