"""A script that leaves its folder before it calls pytest, which starts the script again."""

import os
import sys

import pytest

if __name__ == "__main__":
    test = os.path.abspath("test_children.py::test_child_is_clean")
    os.chdir("/")
    sys.exit(pytest.main(["--softverbs", test]))
