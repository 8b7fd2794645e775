"""Findings that are no test's. Each test is run alone: it passes, and the session fails."""

import subprocess
import sys

import pytest
from test_children import start_holder
from verbs import call, open_device

FORGOTTEN = []


@pytest.fixture(scope="module")
def wrong_set_up():
    return subprocess.run(["busy-pd"]).returncode


@pytest.mark.softverbs_ignore("misuse")
def test_set_up(wrong_set_up):
    assert wrong_set_up == 0


@pytest.fixture(scope="module")
def wrong_teardown():
    context = open_device()
    yield call("ibv_alloc_pd", context)
    call("ibv_close_device", context)


@pytest.mark.softverbs_ignore("leak")
def test_teardown(wrong_teardown):
    assert wrong_teardown


@pytest.fixture(scope="module")
def at_the_end(request):
    return request.addfinalizer


@pytest.mark.softverbs_ignore("leak")
def test_added_finalizer(at_the_end):
    at_the_end(lambda: subprocess.run(["leaked-cq"]))
    assert subprocess.run(["read-order"]).returncode == 0


@pytest.fixture(scope="session")
def never_stopped():
    FORGOTTEN.append(start_holder())
    return FORGOTTEN[-1]


def test_server(never_stopped):
    assert never_stopped.poll() is None


class TestLateProgram:
    def test_starts_it(self):
        code = "import sys, verbs; sys.stdin.read(); verbs.open_device()"
        FORGOTTEN.append(subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE))
        assert FORGOTTEN[-1].poll() is None

    def test_sees_it_leak(self):
        child = FORGOTTEN.pop()
        child.communicate()
        assert child.returncode == 0
