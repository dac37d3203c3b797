"""Train a convolutional net with batch norm and dropout."""

import numpy as np
import optax
from flax import nnx


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x)))).mean((1, 2)))


@nnx.jit
def step(net, optimizer, images, labels):
    def loss(net):
        return optax.softmax_cross_entropy_with_integer_labels(net(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(net)
    optimizer.update(net, gradients)
    return value


images = np.random.default_rng(0).normal(size=(32, 8, 8, 1)).astype(np.float32)
labels = (images.mean((1, 2, 3)) > 0).astype(np.int32)
net = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(net, optax.adam(0.03), wrt=nnx.Param)
print([float(step(net, optimizer, images, labels)) for _ in range(30)])
