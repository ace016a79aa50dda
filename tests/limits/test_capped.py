"""The caps under which the other tests run are real."""

import pytest

from testbed.capped import capped


@pytest.mark.parametrize(
    ("expression", "sign"),
    [("len(bytearray(2**26))", "MemoryError"), ("sum(range(10**12))", "ended with -")],
)
def test_work_beyond_a_cap_fails(expression, sign):
    with pytest.raises(AssertionError, match=sign):
        capped("", expression, megabytes=20, seconds=0)
