"""Reports rank 0's progress to the cluster, where Trainer or Open Data Hub has asked for it.

Trainer names a server to post to. Open Data Hub polls the pod, and takes the last values from its
termination message. Neither may ever fail or slow the training.
"""

import contextlib
import datetime
import http.client
import http.server
import json
import math
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob.contract import env, events
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.events import Progress
from kfp_trainjob.contract.secrets import transport
from kfp_trainjob.contract.util.log import logger

_URL, _TOKEN, _AUTHORITY = (f"KUBEFLOW_TRAINER_SERVER_{end}" for end in ("URL", "TOKEN", "CA_CERT"))
_POST_SECONDS = 5.0


@contextlib.contextmanager
def published(work: Path) -> Iterator[None]:
    path = work / "progress"
    with contextlib.ExitStack() as stack:
        if os.environ.get(_URL):
            os.environ[env.PROGRESS_FILE] = str(path)
            stack.enter_context(_posted(path))
        if os.environ.get(env.METRICS_PORT):
            os.environ[env.PROGRESS_FILE] = str(path)
            stack.enter_context(_served(path))
        yield


def _latest(path: Path) -> Progress | None:
    event = events.find(path.read_text())[1] if path.exists() else None
    return event if isinstance(event, Progress) else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _overall(progress: Progress) -> dict[str, int]:
    return {
        "progressPercentage": min(100 * progress.step // max(progress.steps, 1), 100),
        "estimatedRemainingSeconds": max(round(_finite(progress.seconds_left) or 0), 0),
    }


def trainer_status(progress: Progress) -> dict[str, object]:
    metrics = {"epoch": progress.epoch, "step": progress.step, **progress.values}
    return {
        **_overall(progress),
        "metrics": [{"name": name, "value": str(value)} for name, value in metrics.items()],
        "lastUpdatedTime": f"{datetime.datetime.now(datetime.timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
    }


def odh_metrics(progress: Progress | None) -> dict[str, object]:
    if progress is None:
        return {}
    return {
        **_overall(progress),
        "currentStep": progress.step,
        "totalSteps": progress.steps,
        "currentEpoch": float(progress.epoch),
        "totalEpochs": progress.epochs,
        "trainMetrics": {name: _finite(value) for name, value in progress.values.items()},
        "evalMetrics": {},
    }


@contextlib.contextmanager
def _posted(path: Path) -> Iterator[None]:
    done = threading.Event()

    def keep_posting() -> None:
        sent, warned, is_last = None, False, False
        while not is_last:
            is_last = done.wait(_POST_SECONDS if sent or warned else 0.5)
            if (progress := _latest(path)) is None or progress == sent:
                continue
            try:
                _post({"trainerStatus": trainer_status(progress)})
                sent = progress
            except (OSError, KeyError, ValueError, UsageError, http.client.HTTPException) as error:
                if not warned:
                    logger.warning(f"Progress does not reach Trainer: {type(error).__name__}.")
                warned = True

    thread = threading.Thread(target=keep_posting, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeout=3)


def _post(body: dict[str, object]) -> None:
    transport.check(os.environ[_URL], "Trainer's token")
    # Read each time: the token is replaced within the hour.
    token = Path(os.environ[_TOKEN]).read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    secure = urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=os.environ[_AUTHORITY])
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
    request = urllib.request.Request(os.environ[_URL], json.dumps(body).encode(), headers)
    direct.open(request, timeout=5).close()


@contextlib.contextmanager
def _served(path: Path) -> Iterator[None]:
    host = os.environ.get(env.METRICS_HOST, "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(odh_metrics(_latest(path))).encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, int(os.environ[env.METRICS_PORT])), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    except (OSError, ValueError, OverflowError) as error:
        logger.warning(f"Progress cannot be served to Open Data Hub: {error}.")
    yield
    with contextlib.suppress(OSError):
        Path(env.TERMINATION_LOG).write_text(json.dumps(odh_metrics(_latest(path))))
