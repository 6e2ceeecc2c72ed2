import json
import os
import struct
from dataclasses import replace

import pytest

from la_jax.checkpoints.containers import read_gguf
from tests.checkpoints.helpers import (
    FUSED,
    LLAMA,
    MODEL,
    SHARD,
    SINGLE,
    SPLIT,
    copy_model,
    refusal,
    rewrite_gguf,
    set_json,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 6260000000\n"
NORM = read_gguf(SINGLE).tensors["lm.output_norm.weight"]


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor_info(name, sizes, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


GGUF_CASES = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "is a web page": b"<!DOCTYPE html><html>",
    "is not a GGUF file": b"\x80\x04 a pickle",
    "is cut short (1,000,000 bytes": SINGLE.read_bytes()[:1_000_000],
    "is cut short, or": SINGLE.read_bytes()[:5000],
    "version 4": header(version=4),
    "big-endian": header(version=3 << 24),
    "claims 1,099,511,627,776 tensors": header(tensors=2**40),
    "claims 1,099,511,627,776 keys": header(keys=2**40),
    "impossible length": header(keys=1) + struct.pack("<Q", 2**62) + bytes(99),
    "array items": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40),
    "unknown type 9": header(keys=1) + text(b"k") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 5000,
    "the key 'k' twice": header(keys=2) + (text(b"k") + bytes(5)) * 2,
    "5 axes": header(1) + tensor_info(b"a", [1] * 5),
    "'a' ends later": header(1) + tensor_info(b"a", [2**63, 2**63]) + bytes(99),
    "'b' ends later": header(1) + tensor_info(b"b", [1], offset=2**63) + bytes(99),
    "impossible F32 shape": header(1) + tensor_info(b"a", [2**60, 0]) + bytes(99),
    "impossible Q4_K shape": header(1) + tensor_info(b"a", [128, 2], kind=12) + bytes(999),
    "alignment": header(1) + tensor_info(b"a", [1], offset=4) + bytes(99),
    "as IQ4_XS": header(1) + tensor_info(b"a", [256], kind=23) + bytes(999),
    "'a' twice": header(2) + tensor_info(b"a", [1]) * 2 + bytes(99),
    "over another": header(2) + tensor_info(b"a", [9]) + tensor_info(b"b", [1], 0, 32) + bytes(99),
    "architecture None": header(),
}


@pytest.mark.parametrize("cause", GGUF_CASES)
def test_broken_gguf(tmp_path, cause):
    (tmp_path / "a.gguf").write_bytes(GGUF_CASES[cause])
    assert cause in refusal(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("cause", "settings", "tensors"),
    [
        ("lacks the tensor 'proj.1.bias'", {}, {"proj.1.bias": None}),
        (r"unknown tensor 'extra\n\x1b'", {}, {"extra\n\x1b": NORM}),
        ("as (16, 16) where", {}, {"lm.output_norm.weight": replace(NORM, shape=(16, 16))}),
        ("architecture 'llama'", {"general.architecture": "llama"}, {}),
        ("llama-gguf-split", {"split.count": 2}, {}),
        ("has no locateanything.lm.n_heads", {"locateanything.lm.n_heads": None}, {}),
        ("over 512 layers", {"locateanything.lm.n_layers": 2**30}, {}),
        ("99999 as locateanything.token.eos", {"locateanything.token.eos": 99999}, {}),
        ("2 token types", {"locateanything.tokenizer.token_types": [1, 1]}, {}),
    ],
)
def test_gguf_of_another_model(tmp_path, cause, settings, tensors):
    assert cause in refusal(rewrite_gguf(SINGLE, tmp_path / "a.gguf", settings, tensors))


def test_wrong_pairs(tmp_path):
    assert "only a vision tower" in refusal(FUSED)
    assert "is no mmproj file" in refusal(LLAMA, SINGLE)
    assert "is missing" in refusal(LLAMA, tmp_path / "absent.gguf")
    assert "drop --mmproj" in refusal(SINGLE, FUSED)
    foreign = rewrite_gguf(FUSED, tmp_path / "a.gguf", {"clip.projector_type": "gemma3"})
    assert "clip.projector_type = 'gemma3'" in refusal(LLAMA, foreign)
    partial = rewrite_gguf(SPLIT, tmp_path / "b.gguf", tensors={"v.blk.1.attn_k.bias": None})
    assert "lacks the tensor 'v.blk.1.attn_k.bias'" in refusal(LLAMA, partial)


def test_paths_that_hold_no_model(tmp_path):
    for name in (tmp_path / "absent", "absent.gguf", "models/absent.gguf", "./a/b", "", "a\0b"):
        assert "There is no file or folder" in refusal(name)
    assert "Cannot read" in refusal("x" * 300)
    assert "holds no config.json" in refusal(tmp_path)
    assert "several models" in refusal(SINGLE.parent)
    assert "has no revision" in refusal(MODEL, revision="main")
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "not an ordinary file" in refusal(tmp_path / "pipe.gguf")


def safetensors(data=b"", **entries):
    keys = ("dtype", "shape", "data_offsets")
    table = {name: dict(zip(keys, entry, strict=True)) for name, entry in entries.items()}
    return text(json.dumps(table).encode()) + data


FILE_CASES = {
    "Git LFS pointer": (SHARD, LFS_POINTER),
    "is cut short (": (SHARD, (MODEL / SHARD).read_bytes()[:-1]),
    "inside its header": (SHARD, (MODEL / SHARD).read_bytes()[:100]),
    "not a safetensors file": (SHARD, struct.pack("<Q", 2**60) + b"{}"),
    "belong to no tensor": (SHARD, safetensors(bytes(8), a=("F32", [1], [4, 8]))),
    "over another": (SHARD, safetensors(bytes(8), a=("F32", [2], [0, 8]), b=("F16", [1], [2, 4]))),
    "do not fit": (SHARD, safetensors(bytes(4), a=("F32", [2**40], [0, 4]))),
    "no usable": (SHARD, safetensors(bytes(4), a=("F32", [1], [-4, 0]))),
    "as 'F8_E4M3'": (SHARD, safetensors(bytes(1), a=("F8_E4M3", [1], [0, 1]))),
    "in two shards": (SHARD, (MODEL / "model-00002-of-00002.safetensors").read_bytes()),
    "00002.safetensors is missing": (SHARD, None),
    "vocab.json is missing": ("vocab.json", None),
    "pickled .bin files are never read": ("model.safetensors.index.json", None),
    "broken JSON": ("config.json", b"[" * 100_000),
    "no JSON object": ("config.json", b"[]"),
    "not UTF-8": ("merges.txt", b"\xff\xfe"),
    "no <IMG_CONTEXT> token": ("added_tokens.json", b"{}"),
}


@pytest.mark.parametrize("cause", FILE_CASES)
def test_broken_folder(tmp_path, cause):
    folder, (name, content) = copy_model(tmp_path), FILE_CASES[cause]
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("config", "model_type", "qwen2_vl", "model_type = 'qwen2_vl'"),
        ("config", "box_start_token_id", 10**9, "where its vocabulary has 379"),
        ("config", "text_config.hidden_size", 512, "where its settings call for (512, 384)"),
        ("config", "text_config.num_hidden_layers", 2, "unknown tensor"),
        ("config", "text_config.num_key_value_heads", 3, "key-value heads do not divide"),
        ("config", "text_config.vocab_size", 1000, "more tokens than its vocab_size"),
        ("config", "text_config.rope_theta", float("nan"), "nan as text_config.rope_theta"),
        ("config", "text_config.rope_scaling", {"type": "yarn"}, "'yarn'"),
        ("config", "text_config.block_size", 8, "block_size = 8"),
        ("config", "vision_config.num_attention_heads", 16, "no multiple of 4"),
        ("config", "vision_config.patch_size", 0, "0 as vision_config.patch_size"),
        ("config", "vision_config.merge_kernel_size", [2, 3], "two equal sizes"),
        ("preprocessor_config", "image_std", [0, 0, 0], "image_std at or near 0"),
        ("added_tokens", "<box>", 10**12, "the id 1000000000000"),
        ("added_tokens", "<box>", 5, "the id 5 to two tokens"),
    ],
)
def test_impossible_settings(tmp_path, file, key, value, cause):
    folder = copy_model(tmp_path)
    set_json(folder / f"{file}.json", key.split("."), value)
    assert cause in refusal(folder)


def test_a_shard_name_cannot_leave_the_folder(tmp_path):
    folder = copy_model(tmp_path)
    outside = (folder / SHARD).rename(tmp_path / SHARD)
    for name in (f"../{SHARD}", str(outside), f"..\\{SHARD}", "..", ["a"]):
        set_json(folder / "model.safetensors.index.json", ["weight_map", "mlp1.0.bias"], name)
        assert "no shard in its own folder" in refusal(folder)
