"""A user's pipeline that takes all its settings from the site file."""

from kfp import dsl

from kfp_trainjob.components import train


@dsl.pipeline
def on_site():
    train(command=["python", "/app/train.py"], num_nodes=2)
