"""One request for a job, which either backend can carry out."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kfp_trainjob.contract import job
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.contract.log import count


@dataclass(frozen=True)
class Placement:
    """What matters on a cluster only."""

    runtime: str = "torch-distributed"
    namespace: str = ""
    queue: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[Mapping[str, Any]] = ()
    pull_secrets: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    s3_secret: str = ""
    lease_seconds: int = 300


@dataclass(frozen=True)
class Request:
    key: str  # The same whenever the same step of the same run starts.
    spec: JobSpec
    code: bytes = b""
    num_nodes: int = 1
    procs_per_node: int | None = None  # None is one for each GPU, or one.
    resources: Mapping[str, str] = field(default_factory=dict)  # By their Kubernetes names.
    env: Mapping[str, str] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)

    @property
    def gpus(self) -> int:
        return sum(int(amount) for name, amount in self.resources.items() if is_gpu(name))

    @property
    def procs(self) -> int:
        return self.procs_per_node or self.gpus or 1

    @property
    def size(self) -> str:
        return f"{count(self.num_nodes, 'node')} with {count(self.procs, 'process')} each"

    def files(self) -> dict[str, bytes]:
        code = {job.CODE_FILE: self.code} if self.code else {}
        return {job.SPEC_FILE: self.spec.dumps().encode(), **code}


def is_gpu(resource: str) -> bool:
    return resource.partition("/")[2] in ("gpu", "gpu.shared")


def derive_key(prefix: str, run_id: str, output_uri: str) -> str:
    """KFP picks an output's URI once for each task and iteration, and keeps it across retries."""
    return f"{prefix}-{hashlib.sha256(f'{run_id} {output_uri}'.encode()).hexdigest()[:16]}"
