"""Spares the tests work in other libraries that changes no result."""

import functools
import os
import sys


def take():
    """It acts on the libraries that are loaded, so call it again after an import."""
    # kfp reads the whole stack's source files, only to name the caller in an error.
    if task := sys.modules.get("kfp.dsl.pipeline_task"):
        stock = vars(task).setdefault("_stock", task.PipelineTask._ensure_container_spec_exists)
        task.PipelineTask._ensure_container_spec_exists = lambda self: (
            stock(self) if self.container_spec is None else None
        )
    # Each ONNX export parses the source of every operator again.
    registration = sys.modules.get("torch.onnx._internal.exporter._registration")
    apis = getattr(registration, "onnxscript_apis", None)
    if apis and not hasattr(apis.get_torchlib_ops, "cache_info"):
        apis.get_torchlib_ops = functools.cache(apis.get_torchlib_ops)
    # No test cuts the power.
    os.fsync = lambda descriptor: os.fstat(descriptor) and None
    return apis
