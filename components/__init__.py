"""The pipeline steps. Call them inside a `@dsl.pipeline` function."""

from kfp_trainjob.components.config.site import Site
from kfp_trainjob.components.evaluate import evaluate
from kfp_trainjob.components.export import export
from kfp_trainjob.components.promote import promote
from kfp_trainjob.components.retrain import retrain
from kfp_trainjob.components.sweep import sweep
from kfp_trainjob.components.train import train

__all__ = ["Site", "evaluate", "export", "promote", "retrain", "sweep", "train"]
