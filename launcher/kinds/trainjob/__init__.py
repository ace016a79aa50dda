"""Kubeflow Trainer's TrainJob and its runtimes."""
