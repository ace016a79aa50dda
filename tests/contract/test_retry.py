"""The retry helper gives up when it is told to, and leaves a training's random numbers alone."""

import itertools
import random

import pytest

from kfp_trainjob.contract.util import retry


class Busy(Exception):
    retry_after = 3


@pytest.mark.parametrize(
    ("errors", "slept", "raised"),
    [
        ([OSError(), Busy()], [1, 3], None),
        ([OSError(), OSError(), Busy()], [1, 2], Busy),
        ([PermissionError()], [], PermissionError),
        ([KeyError()], [], KeyError),
    ],
)
def test_a_call_is_repeated_while_its_error_passes(errors, slept, raised, monkeypatch):
    pauses, pending = [], list(errors)
    monkeypatch.setattr(retry.time, "sleep", pauses.append)

    def call():
        if pending:
            raise pending.pop(0)
        return "done"

    def run():
        return retry.retry(
            call, (OSError, Busy), lambda e, _: type(e) is not PermissionError, [1, 2]
        )

    if raised:
        with pytest.raises(raised):
            run()
    else:
        assert run() == "done"
    assert pauses == slept


def test_pauses_grow_to_their_limit_and_draw_nothing_from_the_global_generator():
    state = random.getstate()
    pauses = itertools.islice(retry.backoff(1, 5), 5)
    assert all(
        most / 2 <= pause <= most for pause, most in zip(pauses, [1, 2, 4, 5, 5], strict=True)
    )
    assert random.getstate() == state
