"""Tests with options of `softverbs run`."""

import logging
import os
import time

import pytest
from test_children import succeeds


@pytest.mark.softverbs_run("--require-rdma")
def test_uses_no_rdma():
    assert succeeds("true")


@pytest.mark.softverbs_run("--require-rdma")
def test_skips_and_needs_no_rdma():
    pytest.skip()


@pytest.mark.softverbs_run("--strict")
@pytest.mark.softverbs_expect("leak")
def test_strict_with_an_expected_leak():
    assert succeeds("leaked-cq")


@pytest.mark.softverbs_run("--timeout 100ms")
@pytest.mark.xfail(strict=True)
def test_known_hang():
    time.sleep(20)
    pytest.skip("the timeout has not come")


@pytest.mark.softverbs_run("--link udp --seed 1")
class TestTwoMarkers:
    @pytest.mark.softverbs_run(options="--seed=2")
    def test_nearer_option_wins(self):
        logging.warning("in the second process")
        assert (os.environ["SOFTVERBS_LINK"], os.environ["SOFTVERBS_SEED"]) == ("udp", "2")


@pytest.mark.softverbs_run(["--link", "udp"])
def test_options_in_a_list():
    assert succeeds("true")


@pytest.mark.softverbs_chaos(seed=1)
def test_misspelt_seeds():
    assert succeeds("true")


@pytest.mark.softverbs_run("--link udp")
@pytest.mark.parametrize("number", [1], ids=[os.environ.get("SOFTVERBS_LINK") or "first"])
def test_changing_id(number):
    assert number == 1


def test_logs():
    logging.warning("in the first process")
    assert succeeds("true")
