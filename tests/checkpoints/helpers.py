"""Small checkpoints, changed in one way each."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.containers import read_gguf
from la_jax.errors import CheckpointError
from tests.support import DEMO, small_gguf

MODEL = DEMO / "model"
SHARD = "model-00001-of-00002.safetensors"
SINGLE = small_gguf("small-q4_k.gguf")
LLAMA = small_gguf("small-llama-Q4_K_M.gguf")
FUSED = small_gguf("mmproj-small-fused.gguf")
SPLIT = small_gguf("mmproj-small-split.gguf")


def copy_model(folder):
    return shutil.copytree(MODEL, folder / "model", copy_function=shutil.copyfile)


def refusal(*args, **kwargs):
    """The one line with which `open_checkpoint` refuses."""
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(*args, **kwargs)
    message = str(caught.value)
    assert message.isprintable()
    assert len(message) < 1000
    return message


def set_json(path, keys, value):
    branch = tree = json.loads(path.read_text(encoding="utf-8"))
    for key in keys[:-1]:
        branch = branch[key]
    branch[keys[-1]] = value
    path.write_text(json.dumps(tree), encoding="utf-8")


def rewrite_gguf(source, target, settings=None, tensors=None, alignment=32):
    """A copy made by the gguf package, with settings or tensors replaced (None removes one)."""
    file = read_gguf(source)
    values = {**file.fields.values, **(settings or {})}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    writer.add_custom_alignment(alignment)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (file.tensors | (tensors or {})).items():
        if tensor is not None:
            kind = gguf.GGMLQuantizationType(tensor.format.gguf_id)
            writer.add_tensor(name, tensor.data.reshape(*tensor.shape[:-1], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def logit_errors(config, path):
    """Gives the largest difference between a checkpoint's logits and the golden ones of a name."""
    import jax

    from la_jax.loading import place
    from la_jax.model.composite import LocateAnything
    from la_jax.processing.images import read_image
    from la_jax.processing.patches import to_pixels

    golden = np.load(path)
    pixels = to_pixels(read_image(DEMO / str(golden["image"])), config.vision)
    apply = jax.jit(LocateAnything(config).apply)

    def error(checkpoint, name):
        # The trainer's folder has a higher limit, which this image is under either way.
        vision = replace(checkpoint.config.vision, max_patches=config.vision.max_patches)
        assert replace(checkpoint.config, vision=vision) == config
        params = place(checkpoint, config, jax.devices("cpu")[0])
        return np.abs(apply({"params": params}, pixels, golden["prompt_ids"]) - golden[name]).max()

    return error


def assert_same_model(actual, expected):
    assert actual.config == expected.config
    for part in ("tokens", "merges", "added"):
        assert getattr(actual.tokenizer, part) == getattr(expected.tokenizer, part)
    assert actual.tensors.keys() == expected.tensors.keys()
    for path, tensor in expected.tensors.items():
        other = actual.tensors[path]
        assert (other.format, other.shape) == (tensor.format, tensor.shape), path
        assert np.array_equal(other.data, tensor.data), path
