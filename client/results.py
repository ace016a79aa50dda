"""What `Client` returns."""

import datetime
import html
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kfp_trainjob.contract.errors import Error

RUNNING, SUCCEEDED, FAILED, CANCELED = "RUNNING", "SUCCEEDED", "FAILED", "CANCELED"
UNKNOWN = "UNKNOWN"
_FRAME_STYLE = "width: 100%; height: 640px; border: 1px solid #e4e7eb; background: #fff"


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run of a pipeline. A run on a KFP server has a `url`, and no outputs or reports."""

    id: str
    state: str
    pipeline: str = ""
    started: datetime.datetime | None = None
    outputs: Mapping[str, object] = field(default_factory=dict)
    reports: list[Path] = field(default_factory=list)
    url: str = ""

    def _repr_html_(self) -> str:
        title = html.escape(f"{self.pipeline} {self.id}".strip())
        if self.url:
            title = f'<a href="{html.escape(self.url)}" target="_blank">{title}</a>'
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(as_text(value))}</td></tr>"
            for name, value in sorted(self.outputs.items())
        )
        # Without that class, Jupyter reads the text between two dollar signs as LaTeX.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b>: '
            f"{html.escape(self.state.lower())}</p><table>{rows}</table>"
            f"{''.join(map(_report_frame, self.reports))}</div>"
        )


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _report_frame(report: Path) -> str:
    """A user's own step may have written the report, so its frame is allowed nothing."""
    try:
        page = html.escape(report.read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return ""  # It was deleted after the run.
    return (
        f"<details><summary>Report of {html.escape(report.parent.name)}</summary>"
        f'<iframe sandbox="" style="{_FRAME_STYLE}" srcdoc="{page}"></iframe></details>'
    )


class RunFailed(Error):
    """A run on a KFP server failed or was terminated."""

    def __init__(self, run: Run, message: str, *, fix: str = "", evidence: str = "") -> None:
        super().__init__(message, fix=fix, evidence=evidence)
        self.run, self.run_id = run, run.id


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A recurring run, as it was set or, after a dry run, as it would be."""

    name: str
    action: str  # "created", "replaced", "unchanged" or "dry run"
    pipeline: str
    version: str
    parameters: Mapping[str, object]
    cron: str | None  # In KFP's six fields.
    interval_seconds: int | None
    catch_up: bool
    max_concurrency: int
    timezone: str
    id: str | None = None
    active: bool | None = None
    url: str | None = None
    next: list[datetime.datetime]
