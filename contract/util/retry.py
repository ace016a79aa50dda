"""Retries and polling, with exponential backoff."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from kfp_trainjob.contract.util.log import logger

Result = TypeVar("Result")
Failure = TypeVar("Failure", bound=Exception)

# The global generator belongs to the user's training, which must not depend on a retry.
_JITTER = random.SystemRandom()


def backoff(first: float = 0.2, longest: float = 4, factor: float = 2) -> Iterator[float]:
    """Yield growing pauses without end. Jitter keeps many clients from returning together."""
    while True:
        yield first * _JITTER.uniform(0.5, 1)
        first = min(first * factor, longest)


def poll(pauses: Iterable[float]) -> Iterator[float]:
    """Yield at once and then after each pause, with the seconds that have passed in all."""
    began = time.monotonic()
    for pause in itertools.chain([0], pauses):
        time.sleep(pause)
        yield time.monotonic() - began


def retry(
    call: Callable[[], Result],
    errors: type[Failure] | tuple[type[Failure], ...],
    should_retry: Callable[[Failure, float], bool],
    pauses: Iterable[float],
) -> Result:
    """Repeat a call until it succeeds, `should_retry` declines or the pauses run out.

    `should_retry` gets the error and the seconds since the first attempt began. An error's
    `retry_after` attribute, if it has one, lengthens the pause.
    """
    began, remaining = time.monotonic(), iter(pauses)
    while True:
        try:
            return call()
        except errors as error:
            pause = next(remaining, None)
            if pause is None or not should_retry(error, time.monotonic() - began):
                raise
            pause = max(pause, getattr(error, "retry_after", 0))
            logger.debug(f"Retrying in {pause:.1f} s after {type(error).__name__}.")
        time.sleep(pause)
