"""Kubeflow Trainer's TrainJob and its runtimes."""

__all__: list[str] = []
