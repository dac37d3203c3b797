"""Train a small convolutional net with the op API alone. This process never imports JAX.

    python examples/train_with_ops.py

It uses the server at OUTBOARD_ADDRESS, or else an embedded one. The task is to tell the direction
of the stripes in a noisy image.
"""

import argparse

import numpy as np

import outboard

SIDE, CLASSES, CHANNELS = 12, 4, 8


def striped_images(chance, count):
    labels = chance.integers(CLASSES, size=count, dtype=np.int32)
    angles = (labels * np.pi / CLASSES)[:, None, None]
    rows, columns = np.indices((SIDE, SIDE))
    phases = chance.uniform(0, 2 * np.pi, (count, 1, 1))
    waves = np.sin(1.5 * (rows * np.cos(angles) + columns * np.sin(angles)) + phases)
    return (waves + chance.normal(size=waves.shape))[..., None].astype(np.float32), labels


class Net:
    def __init__(self, s):
        def weights(*shape):
            draw = s.run("TruncatedNormal", shape=shape, dtype="float32", seed=1)
            return s.variable(value=draw * float(np.prod(shape[:-1]) ** -0.5))

        self.s = s
        self.filters, self.dense = weights(3, 3, 1, CHANNELS), weights(CHANNELS, CLASSES)
        self.bias = s.variable(value=np.zeros(CLASSES, np.float32))
        self.variables = [self.filters, self.dense, self.bias]

    def __call__(self, images):
        run = self.s.run
        x = run("Conv2D", images, self.filters, strides=[1, 1, 1, 1], padding="VALID")
        x = run(
            "MaxPool", run("Relu", x), ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID"
        )
        return run("Mean", x, axis=[1, 2]) @ self.dense + self.bias


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    steps = parser.parse_args().steps
    chance = np.random.default_rng(0)

    with outboard.connect() as s:
        net = Net(s)
        velocities = [s.variable(value=s.run("ZerosLike", w)) for w in net.variables]

        def step(images, labels):
            with outboard.GradientTape() as tape:
                losses, _ = s.run("SparseSoftmaxCrossEntropyWithLogits", net(images), labels)
                loss = s.run("Mean", losses)
            gradients = tape.gradient(loss, net.variables)
            for w, velocity, gradient in zip(net.variables, velocities, gradients, strict=True):
                velocity.assign(0.9 * velocity + gradient)
                w.assign_sub(0.05 * velocity)
            return loss

        # `step` also works as it is, op by op. Traced, it is one command and one XLA program.
        train = s.function(
            step, outboard.TensorSpec([None, SIDE, SIDE, 1]), outboard.TensorSpec([None], "int32")
        )
        for number in range(steps):
            loss = train(*striped_images(chance, 64))
            if number % 40 == 0:
                print(f"step {number:3}: loss {loss:.3f}")

        images, labels = striped_images(chance, 1000)
        guesses = s.run("ArgMax", net(images), dimension=1, output_type="int32")
        print(f"accuracy on new images: {s.run('Mean', (guesses == labels).astype('float32')):.1%}")


if __name__ == "__main__":
    main()
