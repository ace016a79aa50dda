"""Logistic regression, with each rank's gradient summed by MPI."""

import os

import numpy
import points
from mpi4py import MPI

world = MPI.COMM_WORLD
xy, labels = points.make(1000, seed=world.rank)
inputs, line = numpy.c_[xy, numpy.ones(len(xy))], numpy.zeros(3)
for _ in range(200):
    errors = 1 / (1 + numpy.exp(-inputs @ line)) - labels
    line -= world.allreduce(errors @ inputs / len(xy)) / world.size
if world.rank == 0:
    print(f"Trained on {world.size} ranks.")
    numpy.save(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "line.npy"), line)
