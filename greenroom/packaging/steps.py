"""A build's steps, and the account of each one's time and attempts."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, get_args

from greenroom.stages import Stage

T = TypeVar("T")
Step = Literal["download", "quantize", "damage", "upload"]
STEPS: tuple[Step, ...] = get_args(Step)

Runner = Callable[[Step, str, Callable[[], Any]], Any]
"""Carries out a step's work on one subject, such as a file. It may try more than once."""


class Steps:
    """Steps overlap, so each one's time is the time that it was busy, and they add up to more than the build's."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._seconds: defaultdict[Step, float] = defaultdict(float)
        self._attempts: dict[Step, Counter[str]] = {step: Counter() for step in STEPS}

    def run(self, step: Step, subject: str, work: Callable[[], T]) -> T:
        def attempt() -> T:
            self._attempts[step][subject] += 1
            with self._timing(step):
                return work()

        result: T = self._runner(step, subject, attempt)
        return result

    def account(self) -> tuple[Stage, ...]:
        return tuple(
            Stage(name=step, seconds=round(self._seconds[step], 2), attempts=max(attempts.values()))
            for step, attempts in self._attempts.items()
            if attempts
        )

    @contextmanager
    def _timing(self, step: Step) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[step] += time.monotonic() - start
