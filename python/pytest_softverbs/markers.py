"""Turning the markers `softverbs_run` and `softverbs_chaos` into options of `softverbs run`."""

import shlex
from collections.abc import Iterable

import pytest

SEED = "softverbs_seed"
REPEATABLE = ("-d", "--device", "--fault", "--ignore", "--expect")


def chaos_of(mark: pytest.Mark) -> tuple[list[int], str]:
    def take(seeds: int | Iterable[int] = (1, 2, 3), kinds: str = "all") -> tuple[list[int], str]:
        if not isinstance(kinds, str):
            raise TypeError
        return list(range(1, seeds + 1) if isinstance(seeds, int) else seeds), kinds

    try:
        return take(*mark.args, **mark.kwargs)
    except TypeError:
        usage = 'softverbs_chaos: expected arguments such as seeds=[1, 2], kinds="read-order"'
        raise pytest.fail.Exception(usage, pytrace=False) from None


def words_of(mark: pytest.Mark) -> list[str]:
    texts = [*mark.args, *mark.kwargs.values()]
    try:
        if set(mark.kwargs) - {"options"} or not all(isinstance(it, str) for it in texts):
            raise ValueError('expected options in a string, such as "--link udp"')
        return shlex.split(" ".join(texts))
    except ValueError as error:
        raise pytest.fail.Exception(f"softverbs_run: {error}", pytrace=False) from None


def options_of(item: pytest.Item) -> list[str]:
    """Of two markers that have the same option, the nearer wins."""
    nearest_first = [*map(words_of, item.iter_markers("softverbs_run"))]
    if mark := item.get_closest_marker("softverbs_chaos"):
        _, kinds = chaos_of(mark)
        if not hasattr(item, "callspec"):
            pytest.fail("softverbs_chaos needs a test that can have parameters", pytrace=False)
        seed = item.callspec.params[SEED]
        nearest_first.insert(0, [f"--chaos={kinds}", f"--seed={seed}"])
    options: list[str] = []
    # The plugin is strict already, and unlike the run it knows what the test accepts.
    settled = {"--strict"}
    for words in nearest_first:
        name, kept = "", []
        for word in words:
            name = word.partition("=")[0] if word.startswith("-") else name
            if name not in settled or name in REPEATABLE:
                kept.append(word)
        settled.update(it.partition("=")[0] for it in words if it.startswith("-"))
        options = kept + options
    return options
