"""A user's Keras script."""

import os
import random

import numpy


def points(size, seed):
    generator = random.Random(seed)
    xy = numpy.array([[generator.random(), generator.random()] for _ in range(size)], "float32")
    return xy, (xy[:, 0] > xy[:, 1]).astype("int64")


def test_data():
    return points(50, seed=2)


if __name__ == "__main__":
    import keras

    keras.utils.set_random_seed(0)
    hidden, last = keras.layers.Dense(4, "tanh"), keras.layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input([2]), hidden, last])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    model.fit(*points(50, seed=1), epochs=5, verbose=0)
    model.save(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "model.keras"))
