"""The logger shows each line once, whatever a user's script does to the logging module."""

import subprocess
import sys

import pytest

from kfp_trainjob.contract.errors import Error, Stopped
from kfp_trainjob.contract.util import log

SCRIPT = """
import atexit, logging, logging.config, os, threading
atexit.register(lambda: logger.warning("at exit"))
from kfp_trainjob.contract.util.log import logger
logger.info("100% plain")
logging.basicConfig(level=logging.DEBUG)
logger.debug("hidden")
logging.config.dictConfig({"version": 1})
logger.info("configured")

(handler,) = logging.getLogger("kfp_trainjob").handlers
with handler.lock:  # As if another thread were writing when this one forks.
    def fork():
        if not os.fork():
            logger.info("forked")
            os._exit(0)
        os.wait()
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()
"""


def test_a_script_gets_each_line_once():
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stderr.splitlines() == ["100% plain", "configured", "forked", "warning: at exit"]


@pytest.mark.parametrize(
    ("level", "expected"),
    [("debug", ["debug: a", "b"]), ("info", ["b"]), ("warning", [])],
)
def test_no_level_hides_a_warning_an_error_or_another_programs_line(level, expected, capsys):
    with log.at_level(level):
        log.logger.debug("a")
        log.logger.info("b")
        log.logger.warning("c")
        log.write_line("d")
        Error("f", fix="g", evidence="e").log()
    assert capsys.readouterr().err.splitlines() == [*expected, "warning: c", "d", "e", "error: f g"]


def test_a_dead_pipe_is_ignored_and_a_signal_handlers_exception_is_not(monkeypatch):
    class Stream:
        def write(self, _):
            raise errors.pop()

    errors = [Stopped("SIGTERM"), BrokenPipeError()]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", Stream())
        log.logger.info("a")
        with pytest.raises(Stopped):
            log.logger.info("b")
