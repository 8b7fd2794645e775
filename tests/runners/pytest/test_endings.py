"""Skips, subtests and expected failures, which must neither hide a finding nor make one up."""

import unittest

import pytest
from test_children import succeeds
from verbs import open_device


class Case(unittest.TestCase):
    def test_skip_test_after_a_misuse(self):
        assert succeeds("busy-pd")
        self.skipTest("too late")

    @unittest.expectedFailure
    def test_expected_failure(self):
        assert succeeds("busy-pd")


def test_raises_skip_test_after_a_misuse():
    assert succeeds("busy-pd")
    raise unittest.SkipTest("too late")


def test_leak_after_a_skipped_subtest(subtests):
    with subtests.test():
        pytest.skip()
    assert open_device()
