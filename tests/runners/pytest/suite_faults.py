"""For SOFTVERBS_FAULTS=port-down, which each test must have."""

from test_faults import ACTIVE, DOWN, port_state


def test_ends_the_fault(softverbs_fault):
    assert port_state() == DOWN
    softverbs_fault("clear")
    assert port_state() == ACTIVE


def test_has_it_again():
    assert port_state() == DOWN
