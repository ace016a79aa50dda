"""Keeps one MLflow run for a job, however often the job restarts."""

import contextlib
import json
import netrc
import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from kfp_trainjob.contract.secrets import transport
from kfp_trainjob.trainer.tracking.base import Point, TrackedRun

_JOB = "kfp_trainjob.job"
_LOGINS = ("TOKEN", "PASSWORD", "AUTH")
_BATCH, _MAX_PARAMS, _MAX_VALUE = 900, 100, 500


class MlflowTracker:
    def __init__(self, tracked: TrackedRun) -> None:
        _keep_login_private(tracked.mlflow["uri"])
        # Its own retries would take minutes.
        os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10")
        os.environ.update(
            MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="1"
        )
        from mlflow import MlflowClient, entities

        self._entities, self._client = entities, MlflowClient(tracked.mlflow["uri"])
        client, job = self._client, tracked.job.rpartition("/")[2]
        name = tracked.mlflow.get("experiment") or "kfp-trainjob"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        key = _key(job)
        runs = client.search_runs([experiment], f"tags.`{_JOB}` = '{key}'", max_results=1)
        run = runs[0] if runs else client.create_run(experiment, tags={_JOB: key}, run_name=job)
        self._run = run.info.run_id
        params = [
            entities.Param(_key(k), (v if isinstance(v, str) else json.dumps(v))[:_MAX_VALUE])
            for k, v in (tracked.params or {}).items()
            if _key(k) not in run.data.params
        ]
        tags = [entities.RunTag(f"kfp_trainjob.{k}", v) for k, v in tracked.tags.items()]
        client.log_batch(self._run, params=params[:_MAX_PARAMS], tags=tags)
        if tracked.params is not None:
            client.update_run(self._run, "RUNNING")

    def send(self, points: Sequence[Point], status: str | None) -> None:
        metrics = [self._entities.Metric(_key(n), v, int(t * 1000), s) for n, v, s, t in points]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(self._run, metrics=metrics[start : start + _BATCH])
        if status:
            self._client.set_terminated(self._run, status)


def _keep_login_private(uri: str) -> None:
    host = urlsplit(uri).hostname or ""
    has_login = any(os.environ.get(f"MLFLOW_TRACKING_{name}") for name in _LOGINS)
    has_login |= os.path.exists(os.path.expanduser("~/.mlflow/credentials"))
    with contextlib.suppress(OSError, netrc.NetrcParseError):  # requests reads that by itself.
        has_login |= bool(netrc.netrc(os.environ.get("NETRC")).authenticators(host))
    if has_login and uri.startswith("http://"):
        transport.check(uri, "Your MLflow login")
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = ",".join(filter(None, [direct, host]))


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name that could not be a path."""
    return re.sub(r"[^\w /-]|^/|/(?=/|$)", "_", name[:250])
