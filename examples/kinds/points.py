"""Points in a square, labelled by which side of a line they lie on."""

import numpy


def make(count, seed):
    xy = numpy.random.default_rng(seed).uniform(-1, 1, (count, 2)).astype("float32")
    return xy, (xy @ [1, -2] > 0.3).astype("int64")


def test_data():
    return make(1000, seed=1000)


def load_line(folder):
    """For a model that is three numbers in `line.npy`."""
    line = numpy.load(folder / "line.npy")
    return lambda xy: 1 / (1 + numpy.exp(-(xy @ line[:2] + line[2])))
