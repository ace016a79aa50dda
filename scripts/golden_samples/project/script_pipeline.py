"""A user's pipeline whose script waits for a preemption after its third epoch."""

from kfp import dsl

from kfp_trainjob.components import train


@dsl.pipeline
def preempted() -> str:
    args = ["--out", "{{kfp_trainjob.output_dir}}", "--preempt-at", 3]
    trained = train(code="fit.py", args=args, model="fit:Net", model_args={"width": 6})
    return trained.outputs["checkpoint_uri"]
