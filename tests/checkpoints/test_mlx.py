"""MLX's builds."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from la_jax import Locator, convert
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.formats import Format
from tests.checkpoints.helpers import logit_errors, refusal, set_json
from tests.support import DATA, DEMO, reference, slow

FOUR_BITS = DATA / "small" / "mlx_4bit"
UP = "language_model.model.layers.1.mlp.up_proj"
KERNEL = "vision_tower.patch_embed.proj.weight"


@pytest.fixture(scope="module")
def error_against(exact_locator):
    return logit_errors(exact_locator.config, DATA / "small" / "mlx_logits.npz")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOUR_BITS, tmp_path / "mlx")


def change_tensors(folder, changes):
    """Each change is a function of the stored tensor, or None to remove it."""
    stored = load_file(folder / "model.safetensors")
    for name, change in changes.items():
        if (tensor := stored.pop(name)) is not None and change:
            stored[name] = np.ascontiguousarray(change(tensor))
    save_file(stored, folder / "model.safetensors")


@pytest.mark.parametrize("golden", ["4bit_float32", "8bit_float32", "bf16"])
def test_each_build_gives_the_golden_logits(error_against, golden):
    build = golden.removesuffix("_float32")
    checkpoint = open_checkpoint(FOUR_BITS if build == "4bit" else reference(f"small/mlx/{build}"))
    assert checkpoint.layout == "MLX"
    assert error_against(checkpoint, golden) < 2e-5


@slow
def test_mixed_bits_stay_packed_and_find_the_shapes(exact_locator):
    tensors = open_checkpoint(FOUR_BITS).tensors
    formats = Counter(tensor.format for tensor in tensors.values())
    assert (formats[Format.MLX4], formats[Format.MLX8]) == (19, 4)
    assert tensors[HEAD] is tensors[EMBEDDING]
    found, expected = (
        locator.detect(DEMO / "sample.png", ["red square", "green circle"])
        for locator in (Locator.load(FOUR_BITS), exact_locator)
    )
    assert found.labels == expected.labels != []
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=4)


def test_converting_keeps_the_values(tmp_path):
    assert convert.main([str(FOUR_BITS), str(tmp_path / "plain"), "--type", "f32"]) == 0
    converted = open_checkpoint(tmp_path / "plain").tensors
    for path, tensor in open_checkpoint(FOUR_BITS).tensors.items():
        np.testing.assert_array_equal(converted[path].values(), tensor.values())


def test_groups_of_128_with_float16_scales(folder):
    set_json(folder / "config.json", ["quantization", UP, "group_size"], 128)
    halved = dict.fromkeys([f"{UP}.scales", f"{UP}.biases"], lambda x: x[:, ::2].astype("f2"))
    change_tensors(folder, halved)
    stored = load_file(folder / "model.safetensors")
    codes = stored[f"{UP}.weight"][..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    scales, biases = (np.float32(stored[name]).repeat(128, axis=1) for name in halved)
    found = open_checkpoint(folder).tensors["language/layer_1/mlp/up/weight"].values()
    np.testing.assert_array_equal(found, np.float32(codes).reshape(256, -1) * scales + biases)


@pytest.mark.parametrize(
    ("keys", "value", "words"),
    [
        (["mode"], "mxfp4", "'quantization.mode' = 'mxfp4'"),
        (["bits"], 6, "'quantization.bits' = 6"),
        ([UP, "group_size"], 32, "up_proj.group_size' = 32"),
        ([UP, "bits"], 8, "up_proj.scales' as (256, 4) where its settings call for (256, 2)"),
        ([UP, "bits"], None, "has no quantization." + UP + ".bits"),
    ],
)
def test_unsupported_or_wrong_settings_are_named(folder, keys, value, words):
    set_json(folder / "config.json", ["quantization", *keys], value)
    assert words in refusal(folder)


def test_codes_without_their_settings_are_refused(folder):
    settings = json.loads((folder / "config.json").read_text())
    del settings["quantization"]
    (folder / "config.json").write_text(json.dumps(settings))
    assert "has no quantization.bits" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (f"{UP}.biases", None, f"lacks the tensor '{UP}.biases'"),
        (f"{UP}.weight", None, f"lacks the tensor '{UP}.weight'"),
        (f"{UP}.scales", lambda x: np.full_like(x, np.nan), "NaN or infinity"),
        (f"{UP}.weight", lambda x: x[:, :5], "no whole groups of 64"),
        (KERNEL, lambda x: x.transpose(0, 3, 1, 2), "call for (96, 14, 14, 3)"),
        (KERNEL, None, f"lacks the tensor '{KERNEL}'"),
    ],
)
def test_damaged_tensors_are_named(folder, name, change, words):
    change_tensors(folder, {name: change})
    assert words in refusal(folder)
