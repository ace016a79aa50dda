"""Keras on several workers, or on a chief with parameter servers if TF_CONFIG has some."""

import os

import keras
import points
import tensorflow as tf

STEPS, RATE = 100, 1.0


def build():
    return keras.Sequential([keras.Input([2]), keras.layers.Dense(2, activation="softmax")])


def gradients(model):
    rows = tf.random.uniform([64], 0, 4000, tf.int32)
    xy, labels = (tf.gather(part, rows) for part in points.make(4000, seed=0))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, model(xy)))
    return tape.gradient(loss, model.trainable_variables)


def with_workers():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = build(), keras.optimizers.SGD(RATE)
        optimizer.build(model.trainable_variables)

    @tf.function
    def step():
        strategy.run(lambda: optimizer.apply(gradients(model), model.trainable_variables))

    for _ in range(STEPS):
        step()
    print(f"Trained on {strategy.num_replicas_in_sync} workers.")
    return model


def with_servers(cluster):
    if cluster.task_type != "chief":
        name, index = cluster.task_type, cluster.task_id
        tf.distribute.Server(cluster.cluster_spec(), name, index, "grpc").join()
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    with strategy.scope():
        model = build()

    @tf.function
    def step():
        for variable, gradient in zip(model.trainable_variables, gradients(model), strict=True):
            variable.value.assign_sub(RATE * gradient)

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    for _ in range(STEPS):
        coordinator.schedule(step)
    coordinator.join()
    print(f"Trained with the weights on {model.trainable_variables[0].value.device}.")
    return model


if __name__ == "__main__":
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    model = with_servers(cluster) if "ps" in cluster.cluster_spec().jobs else with_workers()
    # Every worker may save: only the chief's folder is kept.
    model.save(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "model.keras"))
