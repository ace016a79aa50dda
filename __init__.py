"""Kubeflow Pipelines components that train as a TrainJob, then evaluate and export."""

import importlib
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import Error, Interrupted, JobFailed, StorageError, UsageError

if TYPE_CHECKING:
    from kfp_trainjob.client.api import Client as Client
    from kfp_trainjob.client.results import Run as Run
    from kfp_trainjob.client.results import RunFailed as RunFailed

__version__ = "0.2.0"
__all__ = ["Error", "Interrupted", "JobFailed", "StorageError", "UsageError", "__version__"]
# These load on first use, and `import *` leaves them out: a job's pod has no kfp and no client/.
_LAZY = {"Client": "api", "Run": "results", "RunFailed": "results"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.client.{_LAZY[name]}"), name)
