"""Faults, each followed by a test that must not have it."""

import subprocess

import pytest
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from verbs import COMMAND

DOWN, ACTIVE = 1, 4


def port_state():
    with Context(name="sv_eth0") as context:
        return context.query_port(1).state


def test_port_down(softverbs_fault):
    softverbs_fault("port-down")
    assert port_state() == DOWN


def test_port_is_up_again():
    assert port_state() == ACTIVE


def test_fails_with_a_fault(softverbs_fault):
    softverbs_fault("port-down")
    softverbs_fault("ibv_alloc_pd=ENOMEM")
    assert port_state() == ACTIVE


def test_no_fault_is_left():
    with Context(name="sv_eth0") as context, PD(context):
        assert port_state() == ACTIVE


def test_failed_call_here_and_in_a_child(softverbs_fault):
    softverbs_fault("ibv_alloc_pd = enomem")
    with Context(name="sv_eth0") as context, pytest.raises(PyverbsRDMAError):
        PD(context)
    softverbs_fault("ibv_open_device")
    assert subprocess.run(["read-order"]).returncode == 1


def test_child_has_no_fault():
    assert subprocess.run(["read-order"]).returncode == 0


def test_removed_device(softverbs_fault):
    softverbs_fault("remove")
    with pytest.raises(PyverbsRDMAError):
        port_state()


def test_device_is_back():
    assert port_state() == ACTIVE


def test_fault_by_the_command():
    assert subprocess.run([COMMAND, "fault", "port-down"]).returncode == 0
    assert port_state() == DOWN


def test_fault_by_the_command_is_gone():
    assert port_state() == ACTIVE


@pytest.fixture
def needs_its_port_at_the_end():
    yield
    assert port_state() == ACTIVE


def test_clean_up_has_no_fault(softverbs_fault, needs_its_port_at_the_end):
    softverbs_fault("port-down")
    assert port_state() == DOWN


def test_misspelt_fault(softverbs_fault):
    softverbs_fault("port-dawn")


def test_loss_without_packets(softverbs_fault):
    softverbs_fault("loss=100%")


@pytest.mark.softverbs_run("--link udp")
@pytest.mark.softverbs_ignore("leak")
def test_loss(softverbs_fault):
    assert subprocess.run(["read-order"]).returncode == 0
    softverbs_fault("loss=100%")
    assert subprocess.run(["read-order"]).returncode == 1
