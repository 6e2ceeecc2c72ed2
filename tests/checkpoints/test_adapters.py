"""What NVIDIA's trainer saves, and PEFT's adapter folders."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from la_jax import convert
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.checkpoints.peft import CONFIG, WEIGHTS
from tests.checkpoints.helpers import (
    FUSED,
    LLAMA,
    MODEL,
    SINGLE,
    assert_same_model,
    copy_model,
    logit_errors,
    refusal,
    set_json,
)
from tests.support import DATA, reference

ADAPTER = DATA / "small" / "peft_adapter"
KEYS, KEYS_NAME = "language/layer_1/attention/k/weight", "layers.1.self_attn.k_proj"
STORED = "base_model.model.language_model.model." + KEYS_NAME
A, B = f"{STORED}.lora_A.weight", f"{STORED}.lora_B.weight"


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def changed_adapter(folder, settings=None, tensors=None):
    """A copy over the demo model, with settings or tensors replaced (None removes a tensor)."""
    folder.mkdir(exist_ok=True)
    stated = json.loads((ADAPTER / CONFIG).read_text()) | {"base_model_name_or_path": "demo"}
    (folder / CONFIG).write_text(json.dumps(stated | (settings or {})))
    stored = load_file(ADAPTER / WEIGHTS) | (tensors or {})
    save_file({name: x for name, x in stored.items() if x is not None}, folder / WEIGHTS)
    return folder


def update(checkpoint, path):
    a, b = checkpoint.adapters[path]
    return b @ a


@pytest.fixture
def trained(tmp_path):
    source = reference("small/official_lora")
    return shutil.copytree(source, tmp_path / "trained", copy_function=shutil.copyfile)


@pytest.fixture(scope="module")
def error_against(exact_locator):
    return logit_errors(exact_locator.config, DATA / "small" / "adapters.npz")


def test_a_peft_adapter_gives_the_golden_logits_also_when_merged(error_against, tmp_path):
    assert error_against(open_checkpoint(ADAPTER, base="demo"), "peft_adapter") < 2e-5
    words = [ADAPTER, tmp_path / "merged", "--base", "demo", "--type", "f32"]
    assert convert.main(list(map(str, words))) == 0
    merged = open_checkpoint(tmp_path / "merged")
    assert not merged.adapters
    assert error_against(merged, "peft_adapter") < 2e-5
    assert error_against(merged, "base") > 1e-2


def test_the_trainers_folder_gives_the_golden_logits(error_against):
    checkpoint = open_checkpoint(reference("small/official_lora"))
    assert error_against(checkpoint, "official_lora") < 2e-5
    kept = {path: pair for path, pair in checkpoint.adapters.items() if "vision" not in path}
    assert error_against(replace(checkpoint, adapters=kept), "official_lora_language_only") < 2e-5


@pytest.mark.parametrize(
    ("key", "rank", "cause"),
    [("use_llm_lora", 0, "has 0 as use_llm_lora"), ("use_backbone_lora", 8, "call for (8, 200)")],
)
def test_the_trainers_ranks_must_fit_its_adapters(trained, key, rank, cause):
    set_json(trained / "config.json", [key], rank)
    assert cause in refusal(trained)


def test_image_settings_may_be_nested_in_the_processors(tmp_path, hub):
    folder = copy_model(tmp_path)
    files, processor = open_checkpoint(folder).files, folder / "processor_config.json"
    processor.write_text('{"patch_size": 14}')
    assert open_checkpoint(folder).files == files  # stored runs know their model by these
    nested = {"in_token_limit": 64, "image_std": [0.25] * 3}
    set_json(processor, ["image_processor"], nested)
    hub.files["org/folder"][processor.name] = processor.read_bytes()
    for checkpoint in map(open_checkpoint, [folder, "org/folder"]):
        vision = checkpoint.config.vision
        assert (vision.max_patches, vision.mean, vision.std) == (64, (0.5,) * 3, (0.25,) * 3)
        assert processor.name in [file.name for file in checkpoint.files]


def test_the_spelling_of_none_that_a_file_names_survives_converting(tmp_path):
    folder, upper = copy_model(tmp_path), open_checkpoint(MODEL).config.tokens.none
    *merges, last = (folder / "merges.txt").read_text("utf-8").splitlines()
    vocab = json.loads((folder / "vocab.json").read_text("utf-8"))
    vocab["none"] = lower = vocab.pop(last.replace(" ", ""))
    (folder / "merges.txt").write_text("\n".join(merges), "utf-8")
    (folder / "vocab.json").write_text(json.dumps(vocab))
    assert open_checkpoint(folder).config.tokens.nones == (upper, lower)
    set_json(folder / "config.json", ["none_token_id"], lower)
    for target in tmp_path / "copy", tmp_path / "copy.gguf":
        assert convert.main([str(folder), str(target)]) == 0
        assert open_checkpoint(target).config.tokens.nones == (lower, upper)
    set_json(folder / "config.json", ["none_token_id"], 7)
    assert "has 7 as none_token_id" in refusal(folder)


def test_the_base_is_found_beside_the_adapter_or_given(tmp_path):
    folder = changed_adapter(tmp_path / "adapter", {"base_model_name_or_path": "model"})
    assert "name it with --base" in refusal(folder)
    base = copy_model(tmp_path)
    for name in folder, folder / WEIGHTS:
        assert base / "config.json" in open_checkpoint(name).files
    assert open_checkpoint(folder, base=SINGLE).files[2:] == (SINGLE,)
    assert open_checkpoint(folder, FUSED, base=LLAMA).files[2:] == (LLAMA, FUSED)
    assert "names itself among its bases" in refusal(folder, base=folder)
    assert "no PEFT adapter: drop --base" in refusal(base, base=SINGLE)


def test_an_adapter_and_its_base_come_from_the_hub(hub, tmp_path):
    settings = {"base_model_name_or_path": "org/folder", "revision": "v1"}
    folder = changed_adapter(tmp_path / "adapter", settings)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.files["org/adapter"] = files | {"adapter_model.bin": b"pickle"}
    checkpoint = open_checkpoint("org/adapter")
    assert len(checkpoint.adapters) == 21
    assert checkpoint.files[-1].parent.name == hub.commits["v1"]
    assert "adapter_model.bin" not in hub.asked_for


def test_an_adapter_inside_a_whole_model_applies_only_on_request(tmp_path, caplog):
    folder = copy_model(tmp_path)
    changed_adapter(folder)
    assert not open_checkpoint(folder).adapters
    assert "to apply it, give --base" in caplog.text
    assert len(open_checkpoint(folder, base=folder).adapters) == 21


@pytest.mark.parametrize(
    ("settings", "rank", "scale", "elsewhere"),
    [
        ({"use_rslora": True}, 4, 6 / 2, 6 / 2),
        ({"rank_pattern": {KEYS_NAME: 2}}, 2, 6 / 2, 6 / 4),
        ({"alpha_pattern": {"proj": 9, r"1\..*k_proj": 1, ".*1.*k_proj": 2}}, 4, 1 / 4, 6 / 4),
    ],
)
def test_options_that_change_the_scale(tmp_path, settings, rank, scale, elsewhere):
    a, b = random(rank, 256), random(64, rank)
    checkpoint = open_checkpoint(changed_adapter(tmp_path, settings, {A: a, B: b}))
    np.testing.assert_allclose(update(checkpoint, KEYS), scale * b @ a, atol=1e-5)
    first = load_file(ADAPTER / WEIGHTS)[B.replace("layers.1", "layers.0")]
    np.testing.assert_allclose(checkpoint.adapters[KEYS.replace("1", "0")][1], elsewhere * first)


def test_whole_tensors_an_embedding_and_a_convolution(tmp_path):
    tensors = {
        "mlp1.3.weight": random(256, 256),
        "mlp1.original_module.3.bias": random(256),
        f"language_model.model.{KEYS_NAME}.base_layer.bias": random(64),
        "language_model.model.embed_tokens.lora_embedding_A": random(4, 1392),
        "language_model.model.embed_tokens.lora_embedding_B": random(256, 4),
        "vision_model.patch_embed.proj.lora_A.weight": random(4, 3, 14, 14),
        "vision_model.patch_embed.proj.lora_B.weight": random(96, 4, 1, 1),
    }
    tensors = {f"base_model.model.{name}": array for name, array in tensors.items()}
    checkpoint = open_checkpoint(changed_adapter(tmp_path, {"lora_alpha": 4}, tensors))
    assert np.array_equal(checkpoint.tensors["projector/fc1/weight"].values(), random(256, 256))
    assert np.array_equal(checkpoint.tensors[KEYS.replace("weight", "bias")].values(), random(64))
    expected = (random(256, 4) @ random(4, 1392)).T
    np.testing.assert_allclose(update(checkpoint, EMBEDDING), expected, atol=1e-5)
    assert HEAD not in checkpoint.adapters
    kernel = np.einsum("oryx,rcij->ocij", random(96, 4, 1, 1), random(4, 3, 14, 14))
    actual = update(checkpoint, "vision/patch_embed/weight")
    np.testing.assert_allclose(actual, kernel.reshape(96, -1), atol=1e-5)
    set_json(tmp_path / CONFIG, ["ensure_weight_tying"], True)
    assert "ensure_weight_tying" in refusal(tmp_path)


def test_an_adapter_of_the_language_model_alone(tmp_path):
    stored = load_file(ADAPTER / WEIGHTS)
    renamed = {name.replace("language_model.", ""): array for name, array in stored.items()}
    alone = open_checkpoint(changed_adapter(tmp_path, tensors=dict.fromkeys(stored) | renamed))
    whole = open_checkpoint(ADAPTER, base="demo")
    assert_same_model(alone, whole)
    assert all(np.array_equal(update(alone, p), update(whole, p)) for p in whole.adapters)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora = True, which is not supported"),
        ({"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"use_rslora": "false"}, {}, "use_rslora = 'false'"),
        ({"r": 8}, {}, "where its settings call for (8, 256)"),
        ({"lora_alpha": None}, {}, "has no lora_alpha"),
        ({"rank_pattern": {"(": 2}}, {}, "no regular expression"),
        ({"base_model_name_or_path": None}, {}, "name the model with --base"),
        ({}, {B: None}, f"{KEYS_NAME}.lora_B"),
        ({}, {A: random(4, 2048)}, "as (4, 2048)"),
        ({}, {B: np.full((64, 4), np.nan, np.float32)}, "NaN"),
        ({}, {A.replace("layers.1", "layers.9"): random(4, 256)}, "no matrix of this model"),
        ({}, {"base_model.model.score.weight": random(4, 256)}, "unknown tensor 'score.weight'"),
        ({}, {"base_model.model.mlp1.3.bias": random(9)}, "holds 'mlp1.3.bias' as (9,)"),
    ],
)
def test_bad_adapters(tmp_path, settings, tensors, cause):
    assert cause in refusal(changed_adapter(tmp_path, settings, tensors))


def test_a_cut_or_pickled_adapter_is_refused_before_its_base_is_sought(tmp_path):
    file = changed_adapter(tmp_path, {"base_model_name_or_path": "/gone"}) / WEIGHTS
    file.write_bytes(file.read_bytes()[:-9])
    assert "is cut short" in refusal(tmp_path)
    file.rename(file.with_suffix(".bin"))
    assert "adapter_model.bin is never read" in refusal(tmp_path)
