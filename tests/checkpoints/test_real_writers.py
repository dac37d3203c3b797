"""Checkpoints fresh from TensorFlow and from Hugging Face, against their own readers."""

import warnings
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from checkpoints.samples import BUNDLES, VARIABLE, assert_same, load, ramp


@pytest.fixture
def writer():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("tensorflow")
        from checkpoints import write_bundles

        yield write_bundles


@pytest.mark.tensorflow
def test_committed_bundles_are_what_tensorflow_writes(writer, tmp_path):
    writer.write_all(tmp_path)
    for folder in "dtypes", "sliced", "training", "saved_model":
        assert_same(load(tmp_path, folder), load(BUNDLES, folder))


@pytest.mark.tensorflow
def test_large_compressible_index(writer, tmp_path):
    arrays = {f"{number:05}/{'layer/' * 20}kernel": ramp(2) + number for number in range(5000)}
    writer.save(tmp_path / "ckpt", list(arrays.items()))
    assert (tmp_path / "ckpt.index").stat().st_size > 2 * 256 * 1024  # several blocks
    assert_same(load(tmp_path, "ckpt"), arrays)


@pytest.mark.tensorflow
def test_slices_larger_than_a_block(writer, tmp_path):
    wide = ramp(3, 5_000_000, dtype="int32")
    writer.save_sliced(tmp_path / "ckpt", {"wide": (wide, ["-:0,4500000", "-:4500000,500000"])})
    assert_same(load(tmp_path, "ckpt"), {"wide": wide})


@pytest.mark.tensorflow
def test_quantized_types_are_integers(writer, tmp_path):
    names = "qint8", "quint8", "qint16", "quint16", "qint32"
    arrays = {name: ramp(3, dtype=name[1:]) for name in names}
    tensors = [(name, writer.tf.bitcast(arrays[name], name)) for name in names]
    writer.save(tmp_path / "ckpt", tensors)
    assert_same(load(tmp_path, "ckpt"), arrays)


@pytest.mark.tensorflow
def test_checkpoint_manager_with_small_shards(writer, tmp_path):
    tf = writer.tf
    state = tf.train.Checkpoint(w=tf.Variable(ramp(50, 40)))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=3000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    prefix = tf.train.CheckpointManager(state, tmp_path, max_to_keep=1).save(options=options)
    assert len(list(tmp_path.glob("*.data-*"))) > 2
    reader = tf.train.load_checkpoint(prefix)
    types = reader.get_variable_to_dtype_map()
    numeric = [name for name in types if types[name] != tf.string]
    assert_same(load(tmp_path, ""), {name: reader.get_tensor(name) for name in numeric})


@pytest.mark.tensorflow
def test_a_saved_iterator_spoils_nothing(writer, tmp_path):
    tf = writer.tf
    state = tf.train.Checkpoint(w=tf.Variable(ramp(3)), data=iter(tf.data.Dataset.range(3)))
    state.write(str(tmp_path / "ckpt"))
    assert_same(load(tmp_path, "ckpt"), {VARIABLE.format("w"): ramp(3)})


@pytest.mark.model
def test_distilgpt2_in_the_hugging_face_cache():
    from huggingface_hub import hf_hub_download

    file = Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    cache = file.parents[3]
    arrays = load(cache, str(file.parent.relative_to(cache)))
    assert arrays["transformer.wte.weight"].shape == (50257, 768)
    assert_same(arrays, load_file(file))
