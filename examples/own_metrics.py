"""Tracks a metric of your own. With `mlflow` in the site, it goes there too."""

from kfp import dsl

from kfp_trainjob.components import Site, train


def halve() -> None:
    from kfp_trainjob.trainer import log_metrics

    for step in range(1, 4):
        log_metrics({"gap": 0.5**step}, step)


@dsl.pipeline
def own_metrics() -> None:
    train(code=halve, site=Site(tensorboard=True))
