"""Tests that use verbs in pytest's own process."""

import pytest
from pyverbs.device import Context
from pyverbs.pd import PD
from verbs import call, open_device


@pytest.fixture(scope="module")
def shared():
    context = open_device()
    yield context
    call("ibv_close_device", context)


@pytest.fixture
def left_to_python():
    return Context(name="sv_eth0")


def test_leak_at_close():
    context = open_device()
    assert call("ibv_alloc_pd", context)
    call("ibv_close_device", context)


def test_never_closes():
    assert open_device()


def test_leak_in_a_shared_context(shared):
    assert call("ibv_alloc_pd", shared)


def test_clean_in_a_shared_context(shared):
    assert not call("ibv_dealloc_pd", call("ibv_alloc_pd", shared))


@pytest.mark.softverbs_expect("leak:ctx")
def test_expects_its_own_leak():
    assert open_device()


def test_pyverbs_frees_by_itself(left_to_python):
    cycle = [Context(name="sv_eth0")]
    cycle.append(cycle)
    assert PD(left_to_python)


class TestPlainClass:
    def setup_method(self):
        self.context = Context(name="sv_eth0")

    def test_object_on_self(self):
        assert PD(self.context)


@pytest.fixture(scope="class")
def context():
    context = open_device()
    yield context
    call("ibv_close_device", context)


class TestLastOfItsFixture:
    def test_leak_that_a_fixture_closes(self, context):
        assert call("ibv_alloc_pd", context)
