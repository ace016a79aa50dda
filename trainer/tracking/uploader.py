"""Reads the job's lines of figures as they come, until its standard input ends."""

import importlib
import json
import math
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.events import read_figures
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.runtime import pip_install

Point = tuple[str, float, int, float]  # A name, a value, a step and a time.
_PAUSE_SECONDS = 2
_MAX_WAITING = 200_000


class _Outlet:
    """Keeps what it could not send, for when the server is back."""

    def __init__(self, name: str, order: dict[str, Any]) -> None:
        self._name, self._order, self._has_warned = name, order, False
        self._sink: Any = None
        self._waiting: list[Point] = []
        in_pod, index = order["in_pod"], order.get("index", "")
        pip_install.provide([name], [], purpose="Tracking", in_pod=in_pod, index=index)

    def send(self, points: list[Point], status: str | None) -> None:
        self._waiting = (self._waiting + points)[-_MAX_WAITING:]
        if self._sink is None and self._order.get("is_lazy") and not self._waiting:
            return
        try:
            module = importlib.import_module(f"{__package__}.{self._name}")
            self._sink = self._sink or module.Sink(self._order)
            self._sink.send(self._waiting, status)
            self._waiting = []
        except Exception as error:  # Whatever it is, the job must not notice.
            if not self._has_warned or status:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
                logger.warning(
                    f"The figures do not reach {self._name}, and the job goes on. {cause}"
                )
            self._has_warned = True


def _outlets(order: dict[str, Any]) -> Iterator[_Outlet]:
    for name in filter(order.get, ("tensorboard", "mlflow")):
        try:
            yield _Outlet(name, order)
        except Error as error:
            logger.warning(f"{error.message} {error.fix}")


def main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_text())
    outlets, status, rest = list(_outlets(order)), None, ""
    points = [(name, value, 0, time.time()) for name, value in order.get("metrics", {}).items()]
    with (folder / "lines").open(errors="replace") as file:
        while status is None:
            if select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]:
                status = sys.stdin.read()
            *lines, rest = (rest + file.read()).split("\n")
            for step, figures in filter(None, map(read_figures, lines)):
                points += [(name, value, step, time.time()) for name, value in figures.items()]
            for outlet in outlets:
                outlet.send([point for point in points if math.isfinite(point[1])], status)
            points = []


if __name__ == "__main__":
    main(Path(sys.argv[1]))
