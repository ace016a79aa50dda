from kfp import dsl

from kfp_trainjob.components import train


@dsl.pipeline
def transformers(num_nodes: int = 1) -> str:
    return train(code="with_transformers.py", num_nodes=num_nodes).outputs["checkpoint_uri"]


@dsl.pipeline
def lightning(num_nodes: int = 1) -> str:
    return train(code="with_lightning.py", num_nodes=num_nodes).outputs["checkpoint_uri"]
