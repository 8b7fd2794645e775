"""Chaos, with seeds as parameters."""

import os
import signal
import socket
import subprocess

import pytest
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPInitAttr


@pytest.fixture(scope="session")
def only_one_at_a_time():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"\0{os.environ.get('PYTEST_XDIST_WORKER')}")
        yield server


def reuses_a_qp_number():
    with Context(name="sv_eth0") as context, PD(context) as pd, CQ(context, 4) as cq:
        numbers = []
        for _ in range(2):
            with QP(pd, QPInitAttr(scq=cq, rcq=cq)) as qp:
                numbers.append(qp.qp_num)
    return numbers[0] == numbers[1]


@pytest.mark.softverbs_chaos(seeds=[4, 7], kinds="qpn-reuse")
def test_chaos_in_this_process(softverbs_seed, only_one_at_a_time):
    assert os.environ["SOFTVERBS_SEED"] == str(softverbs_seed)
    assert reuses_a_qp_number()


def test_no_chaos_in_this_process(only_one_at_a_time):
    assert not reuses_a_qp_number()


@pytest.mark.softverbs_chaos(1, "read-order")
def test_lacks_a_fence():
    assert subprocess.run(["read-order"]).returncode == 0


@pytest.mark.softverbs_chaos
def test_has_a_fence():
    assert subprocess.run(["read-order", "fixed"]).returncode == 0


@pytest.mark.softverbs_chaos(1)
def test_leak_under_chaos():
    assert subprocess.run(["leaked-cq"]).returncode == 0


@pytest.mark.softverbs_chaos(1)
def test_crash_under_chaos():
    signal.raise_signal(signal.SIGKILL)


@pytest.mark.softverbs_chaos(1)
def test_skip_under_chaos():
    pytest.skip()


@pytest.mark.softverbs_chaos(1, kinds="lat")
def test_misspelt_chaos(softverbs_seed):
    assert softverbs_seed is None
