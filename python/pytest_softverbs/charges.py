"""Charging each finding to the test or the fixture that has caused it."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from time import sleep

from .lineage import Lineage
from .run import Finding, Run

# In fiftieths of a second, for a program that has been told to end but not been waited for.
STEPS_TO_END = 100


@dataclass(eq=False)
class Party:
    """A test, a fixture that outlives one, or the imports."""

    name: str = ""
    accepted: set[str] = field(default_factory=set)
    unjudged: list[Finding] = field(default_factory=list)
    has_ended: bool = False


class Charges:
    def __init__(self, run: Run, ignored: set[str]) -> None:
        self._run, self.ignored = run, ignored
        self._lineage = Lineage[Party]()
        self._imports = self._test = Party()
        # The fixtures that are being set up or torn down, with the objects that were there before.
        self._fixtures: dict[Party, set[object]] = {}
        # This process's objects: those of imports, those of fixtures that outlive a test, those
        # that a test has answered for, and those that the running test had when a fixture began.
        self._of_imports: set[object] = set()
        self._of_fixtures: set[object] = set()
        self._of_tests: set[object] = set()
        self._of_this_test: set[object] = set()
        # The processes that have a device open, and those of them that a test has answered for.
        self._pids: set[int] = set()
        self._left_running: set[int] = set()
        self.of_no_test: list[str] = []

    def look(self, *programs: int) -> list[Finding]:
        """Fetches findings. Returns a leak for each object of this process and of `programs`."""
        current = next(reversed(self._fixtures), self._test)
        look = self._run.look([os.getpid(), *programs])
        self._lineage.forget_ended()
        self._lineage.note_new(current, look.pids)
        for it in look.findings:
            if not (it.leaked in self._of_tests or it.leaked and it.pid in self._left_running):
                self._charge(it, current)
        # Numbers begin again once the process has closed every device.
        for objects in self._of_imports, self._of_fixtures, self._of_tests, self._of_this_test:
            objects.intersection_update(it.leaked for it in look.held)
        self._pids = look.pids
        self._left_running &= look.pids
        return look.held

    def _charge(self, finding: Finding, current: Party) -> None:
        starter = self._lineage.starters.get(finding.pid)
        if starter and starter.has_ended:
            starter.unjudged.append(finding)
            self._fail_session(starter)
        elif starter is self._test or finding.leaked in self._of_this_test:
            self._test.unjudged.append(finding)
        else:
            current.unjudged.append(finding)

    def judge(self, party: Party) -> list[str]:
        findings, party.unjudged = party.unjudged, []
        return [it.text for it in findings if it.names.isdisjoint(party.accepted | self.ignored)]

    def _fail_session(self, party: Party) -> None:
        self.of_no_test += [party.name + it for it in self.judge(party)]

    def judge_outside_tests(self) -> None:
        self.look()
        self._fail_session(self._test)

    def forget(self) -> None:
        """Drops what has come since the last look, which an inner run has judged."""
        self.look()
        self._test.unjudged.clear()
        self._left_running |= self._programs(lambda it: it is self._test)

    def end_imports(self) -> None:
        self._of_imports.update(it.leaked for it in self.look())
        self._fail_session(self._imports)
        self._test = Party()

    def begin_test(self, test: Party) -> None:
        self.judge_outside_tests()
        self._test = test

    def end_test(self) -> None:
        self._test.has_ended = True
        self._test = Party()

    def enter(self, fixture: Party) -> None:
        if fixture not in self._fixtures:
            held: set[object] = {it.leaked for it in self.look()}
            if not self._fixtures:
                self._of_this_test = held - self._known()
            self._fixtures[fixture] = held

    def leave(self, fixture: Party) -> None:
        if fixture in self._fixtures:
            held = {it.leaked for it in self.look()}
            self._of_fixtures |= held - self._fixtures.pop(fixture)
            self._fail_session(fixture)

    def _known(self) -> set[object]:
        return self._of_imports | self._of_fixtures | self._of_tests

    def left_by_test(self, let_go: Callable[[], None]) -> list[Finding]:
        """What the test has left here and in its programs. A later test must not be blamed."""
        left = self._left_besides(self._known(), let_go)
        self._of_tests.update(it.leaked for it in left)
        return left + self._left_in_programs(lambda it: it is self._test, even_without_device=True)

    def end_session(self, let_go: Callable[[], None]) -> None:
        left = self._left_besides(self._of_imports | self._of_tests, let_go)
        # What an import has started may be stopped at exit.
        left += self._left_in_programs(lambda it: it is not self._imports)
        for it in left:
            self._charge(it, self._test)
        self._fail_session(self._test)

    def _left_besides(self, known: set[object], let_go: Callable[[], None]) -> list[Finding]:
        if all(it.leaked in known for it in self.look()):
            return []
        let_go()
        gc.collect()
        return [it for it in self.look() if it.leaked not in known]

    def _programs(self, is_meant: Callable[[Party], bool]) -> set[int]:
        return {pid for pid, starter in self._lineage.starters.items() if is_meant(starter)}

    def _left_in_programs(
        self, is_meant: Callable[[Party], bool], even_without_device: bool = False
    ) -> list[Finding]:
        held: list[Finding] = []
        # Steps are counted, since a test may have frozen the clock.
        for _ in range(STEPS_TO_END):
            programs = self._programs(is_meant) - self._left_running
            if programs.isdisjoint(self._pids) and not (
                even_without_device and any(map(self._lineage.is_running, programs))
            ):
                if programs:
                    # One may have ended since the last look.
                    self.look()
                return []
            sleep(0.02)
            held = [it for it in self.look(*programs) if it.pid in programs]
        self._left_running.update(it.pid for it in held)
        return held
