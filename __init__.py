"""Kubeflow Pipelines components that train as a TrainJob, then evaluate and export."""

from kfp_trainjob.contract.errors import Error

__version__ = "0.2.0"
__all__ = ["Error", "__version__"]
