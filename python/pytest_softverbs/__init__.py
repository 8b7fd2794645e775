"""The pytest plugin of softverbs: `pytest --softverbs`.

`isolated` imports it before pytest starts, which pytest warns of unless it finds this word here:
PYTEST_DONT_REWRITE
"""
