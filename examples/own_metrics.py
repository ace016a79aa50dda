"""Tracks a figure of your own. With `mlflow` in the site, it goes there too."""

from kfp import dsl

from kfp_trainjob.components import Site, train


def halve() -> None:
    for step in range(1, 4):
        print(f"Metrics at step {step}: gap {0.5**step}")


@dsl.pipeline
def own_metrics() -> None:
    train(code=halve, site=Site(tensorboard=True))
