"""Write the bundles that the tests read, with real TensorFlow.

To renew the committed ones: `PYTHONPATH=tests python -m checkpoints.write_bundles`.
"""

import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

from checkpoints.samples import BUNDLES, EVERY_DTYPE, ONLY_TENSORFLOW, SLICED, ramp


def save(prefix, arrays, slices=None):
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=[name for name, _ in arrays],
        shape_and_slices=slices or [""] * len(arrays),
        tensors=[tf.constant(array) for _, array in arrays],
    )


def save_sliced(prefix, tensors):
    """Deal the slices out to two shards, as parameter servers would."""
    parts = []
    for name, (array, slices) in tensors.items():
        for text in slices:
            extents = [None if x == "-" else [*map(int, x.split(","))] for x in text.split(":")]
            box = tuple(slice(x[0], sum(x)) if x else slice(None) for x in extents)
            parts.append(((name, array[box]), f"{' '.join(map(str, array.shape))} {text}"))
    shards = [f"{prefix}-part{number}" for number in range(2)]
    for number, shard in enumerate(shards):
        arrays, slices = zip(*parts[number::2], strict=True)
        save(shard, arrays, list(slices))
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=shards, destination_prefix=str(prefix), delete_old_dirs=False
    )


def write_all(folder):
    arrays = EVERY_DTYPE | ONLY_TENSORFLOW | {"words": [b"one", b"three"]}
    save(folder / "dtypes/ckpt", list(arrays.items()))
    save_sliced(folder / "sliced/ckpt", SLICED)

    model = tf.train.Checkpoint(kernel=tf.Variable(ramp(3, 4)), bias=tf.Variable(ramp(4) * 0))
    model.write(str(folder / "training/ckpt-1"))
    model.bias.assign(ramp(4) - 1)
    model.write(str(folder / "training/ckpt-2"))
    prefixes = [str(folder / f"training/ckpt-{number}") for number in (1, 2)]
    tf.compat.v1.train.update_checkpoint_state(
        str(folder / "training"), prefixes[-1], prefixes, all_model_checkpoint_timestamps=[1, 2.5]
    )
    module = tf.Module()
    module.kernel, module.bias = model.kernel, model.bias
    tf.saved_model.save(module, str(folder / "saved_model"))


if __name__ == "__main__":
    # Written elsewhere and copied, so that the `checkpoint` file names a folder that is gone.
    with tempfile.TemporaryDirectory() as scratch:
        write_all(Path(scratch))
        shutil.copytree(scratch, BUNDLES, dirs_exist_ok=True)
