"""Checks of the product's messages that hold when a message is reworded.

A test asserts an error's type and the facts that its message must name: the file, the row, the
argument, the value. A log line that reports an event and has no such fact is named once, below.
"""

import contextlib
import re

import pytest


def _pattern(fact):
    """Matches a fact as a whole, so 3 is not found in 30, 0.3, -3 or the path pytest-3."""
    if isinstance(fact, re.Pattern):
        return f"(?:{fact.pattern})"
    text = str(fact)
    assert text, "An empty fact is in every message."
    before = r"(?<![\w-])" if re.match(r"[\w-]", text) else ""
    after = r"(?!\w|-\w)" if re.match(r"\w", text[-1]) else ""
    before += r"(?<!\d[.,])" if text[0].isdigit() else ""
    after += r"(?![.,]\d)" if text[-1].isdigit() else ""
    return before + re.escape(text) + after


def names(text, *facts):
    """Return whether the text has every fact. A fact is a string, a number, a path or a pattern."""
    assert facts, "There is no fact to look for."
    return all(re.search(_pattern(fact), str(text), re.MULTILINE) for fact in facts)


def assert_names(text, *facts):
    __tracebackhide__ = True
    assert facts, "There is no fact to look for."
    missing = [fact for fact in facts if not names(text, fact)]
    assert not missing, f"The text does not name {missing}:\n{str(text)[-4000:]}"


def line_with(*facts):
    """Return a pattern for one line that has every fact, in any order."""
    return re.compile("^" + "".join(f"(?=.*{_pattern(f)})" for f in facts) + ".*", re.MULTILINE)


def lines_with(text, *facts):
    return [match[0] for match in line_with(*facts).finditer(text)]


def assert_line(text, *facts):
    """Assert that one line has every fact, which a long log could otherwise have by chance."""
    __tracebackhide__ = True
    assert lines_with(text, *facts), f"No line names {list(facts)}:\n{text[-4000:]}"


def assert_error(log, *facts):
    """Assert that a command's log ends with an error that it raised on purpose, with every fact."""
    __tracebackhide__ = True
    last = log.rstrip().rpartition("\n")[2]
    assert_names(last, ERROR, *facts)
    assert not names(last, UNEXPECTED), last


@contextlib.contextmanager
def refused(kind, *facts):
    """Expect an error of this type and its exit status, whose text has every fact."""
    __tracebackhide__ = True
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.exit_status == kind.exit_status, repr(caught.value)
    if facts:
        assert_names(caught.value, *facts)


# The parts that many messages share.
ERROR = re.compile(r"^error: ")
WARNING = re.compile(r"\bwarning: ")
NOTE = re.compile(r"\bnote: ")
EVIDENCE = re.compile(r"\bSeen: ")
UNEXPECTED = re.compile(r"--debug")
EMPTY = re.compile(r"is empty|holds no examples")
MISSING = re.compile(r"\bmissing\b")
SURPLUS = re.compile(r"\bunexpected\b")
BAD_DIGEST = re.compile(r"\b(?:checksum|digest)\b")
FREE_SPACE = re.compile(r"Free some space")
UPGRADE = re.compile(r"\b[Uu]pgrade\b")


def suggests(name):
    """The nearest known name is offered, and not merely listed with the others."""
    return re.compile(f"Did you mean {re.escape(repr(name))}")


# The events of a run.
RUN_ID = re.compile(r"\bRun (\S+)")
CONTINUE_COMMAND = re.compile(r"To continue it: kfp-trainjob (.*)")
REPORT_PATH = re.compile(r"Report: (.*)")
RUN_TERMINATED = re.compile(r"run was terminated")
INSTALLING = re.compile(r"\bInstalling\b")
EXPORTED = re.compile(r"\bExported \S+ reloaded")
RESCORING = re.compile(r"Scoring the current model")
WEIGHTS_IDENTICAL = re.compile(r"weights are identical")
RUNS_STORED_CODE = re.compile(r"only what you trust")
NO_KNOWN_DIFFERENCE = re.compile(r"Nothing that is recorded differs")
NAME_TAKEN = re.compile(r"has that name")
DATA_CHANGED = re.compile(r"the data changed")
NOTHING_CHANGED = re.compile(r"Nothing has changed")

# The events of a job.
JOB_STARTED = re.compile(r"\bStarting job\b")
JOB_CREATED = re.compile(r"\bCreated (?:TrainJob|PyTorchJob|TFJob|MPIJob|RayJob)\b")
JOB_ADOPTED = re.compile(r"\bAdopted\b")
LEFTOVERS_ENDED = re.compile(r"that the job left running")
JOB_RUNNING = re.compile(r"The job is running")
ALREADY_DONE = re.compile(r"has already (?:finished|succeeded)")
NOT_SUSPENDED = re.compile(r"was not suspended")
OBJECT_EXISTS = re.compile(r"exists, and is used")
WAITING = re.compile(r"\bWaiting: ")
RESTARTING = re.compile(r"\bRestarting \((\d+) of (\d+)\)")
LINES_LEFT_OUT = re.compile(r"\(([\d,]+) lines? left out")


def restarting(number, limit, *facts):
    return line_with(re.compile(rf"\bRestarting \({number} of {limit}\)"), *facts)


def waiting(*facts):
    return line_with(WAITING, *facts)


# The causes of a wait, a restart or a failure that have no name in Kubernetes' own text.
API_TROUBLE = re.compile(r"API is in trouble")
NO_PODS = re.compile(r"pods have not been created")
AWAITS_QUOTA = re.compile(r"waits for quota")
SUSPENDED = re.compile(r"\b[Ss]uspended\b")
EVICTED = re.compile(r"\b[Ee]victed\b")
PREEMPTED = re.compile(r"\b[Pp]reempted\b")
DELETED = re.compile(r"\b[Dd]eleted\b")
SIGNALLED = re.compile(r"\bsignal\b")
REBOOTED = re.compile(r"was restarted")
MACHINE_SILENT = re.compile(r"stopped reporting")
MACHINE_LOST = re.compile(r"tainted or lost")
RAY_JOB_STOPPED = re.compile(r"stopped its Ray job")
LOST_PEER = re.compile(r"lost a connection")
OWN_ERROR = re.compile(r"Correct the error above")

# The events of a training.
RESUMED = re.compile(r"\bResuming from step (\d+)")
STOPPED_AND_SAVED = re.compile(r"stopped at step (\d+)")
STOPPED_EARLY = re.compile(r"Stopping early")
COMMITTED = re.compile(r"\bCommitted .* as (\S+)")
NOT_WARM_STARTED = re.compile(r"is left as it is")
SAVE_UNFINISHED = re.compile(r"did not finish")


def resharded(processes):
    return line_with(RESUMED, re.compile(rf"saved by {processes}\b"))
