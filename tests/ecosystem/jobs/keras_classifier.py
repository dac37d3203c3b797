"""Fit, evaluate and predict with Keras 3 on its JAX backend."""

import os

import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
import keras

keras.utils.set_random_seed(0)
tokens = np.random.default_rng(0).integers(0, 20, (128, 6))
labels = (tokens[:, 0] > 9).astype(np.int32)
model = keras.Sequential(
    [
        keras.layers.Embedding(20, 8),
        keras.layers.GRU(8),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(2),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.03), loss, metrics=["accuracy"])
print(model.fit(tokens, labels, epochs=4, verbose=0).history)
print(model.evaluate(tokens, labels, verbose=0), model.predict(tokens[:3], verbose=0).tolist())
