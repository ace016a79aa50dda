"""One pipeline for each kind of job: `kfp-trainjob run pipelines.py:keras_workers`."""

from kfp import dsl

from kfp_trainjob.components import evaluate, export, train


def score_and_export(trained, **model):
    checkpoint = trained.outputs["checkpoint"]
    export(checkpoint=checkpoint, input_shape=[2], **model)
    return evaluate(checkpoint=checkpoint, data="points:test_data", **model).outputs["score"]


@dsl.pipeline
def keras_workers() -> float:
    return score_and_export(train(kind="TFJob", code="with_keras.py", num_nodes=2))


@dsl.pipeline
def keras_servers() -> float:
    trained = train(kind="TFJob", code="with_keras.py", num_nodes=2, parameter_servers=1)
    return score_and_export(trained)


@dsl.pipeline
def mpi(procs: int = 1) -> float:
    trained = train(kind="MPIJob", code="with_mpi.py", num_nodes=2, procs_per_node=procs)
    return score_and_export(trained, load="points:load_line")


@dsl.pipeline
def ray() -> float:
    trained = train(kind="RayJob", code="with_ray.py", model="with_ray:Line", num_nodes=2)
    return score_and_export(trained)


@dsl.pipeline
def jax() -> float:
    trained = train(runtime="jax-distributed", code="with_jax.py", num_nodes=2)
    return score_and_export(trained, load="points:load_line")


@dsl.pipeline
def xgboost() -> float:
    trained = train(runtime="xgboost-distributed", code="with_xgboost.py", num_nodes=2)
    return score_and_export(trained, load="with_xgboost:load")


@dsl.pipeline
def own_manifest() -> str:
    return train(manifest="job.yaml").outputs["checkpoint_uri"]
