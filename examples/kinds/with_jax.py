"""Logistic regression, with each process's gradient gathered by JAX."""

import os

import jax
import numpy
import points
from jax.experimental import multihost_utils

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"],
    int(os.environ["JAX_NUM_PROCESSES"]),
    int(os.environ["JAX_PROCESS_ID"]),
)
xy, labels = points.make(1000, seed=jax.process_index())


@jax.jit
@jax.grad
def gradient(line):
    logits = xy @ line[:2] + line[2]
    return (jax.nn.softplus(logits) - labels * logits).mean()


line = numpy.zeros(3)
for _ in range(200):
    line -= multihost_utils.process_allgather(gradient(line)).mean(axis=0)
if jax.process_index() == 0:
    print(f"Trained on {jax.process_count()} processes.")
    numpy.save(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "line.npy"), line)
