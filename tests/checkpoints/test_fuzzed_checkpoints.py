"""Whatever a file says, it is refused in one line or gives a model that holds together."""

import json
import random
import struct
import tracemalloc

import pytest

from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.names import tensor_table
from la_jax.errors import CheckpointError
from tests.caps import capped, scrambled
from tests.checkpoints.helpers import FUSED, LLAMA, SHARD, SINGLE, SPLIT, copy_model
from tests.support import lengthy

NUMBERS = [0, 1, 3, 8, 9, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
JSON_VALUES = [
    *NUMBERS,
    *(-1, 10**400, 0.5, float("inf"), float("nan"), None, True),
    *("", "a\nb", "\ud800", "x" * 10_000, [], {}, [[]], [None], [0, 0], [2**62] * 3, {"a": 1}),
]


@capped()
def is_refused(*files):
    try:
        checkpoint = open_checkpoint(*files)
    except CheckpointError as error:
        assert str(error).isprintable()
        assert len(str(error)) < 1000
        return True
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    shapes = {path: tensor.shape for path, tensor in checkpoint.tensors.items()}
    assert shapes == {entry.path: entry.shape for entry in tensor_table(config)}
    assert all(0 <= index < config.language.vocab_size for index in vars(config.tokens).values())
    assert tokenizer.decode(tokenizer.encode("red <box>é")) == "red <box>é"
    return False


def header_spots(content):
    """Positions in a GGUF header, leaving out the bulk of the vocabulary, which is only text."""
    end = content.rindex(b".weight", 0, 60_000) + 60
    return [*range(min(2000, end)), *range(max(0, end - 5000), end)]


@pytest.mark.parametrize("source", [SINGLE, LLAMA, FUSED, SPLIT], ids=lambda path: path.name)
def test_gguf_headers(tmp_path, source):
    content, rng, path = source.read_bytes(), random.Random(0), tmp_path / "a.gguf"
    files = {SINGLE: [path], LLAMA: [path, FUSED]}.get(source, [LLAMA, path])
    path.write_bytes(content)
    spots, refused = header_spots(content), 0
    with path.open("r+b", buffering=0) as file:
        for _ in range(75):
            spot = rng.choice(spots)
            file.seek(spot)
            file.write(struct.pack("<Q", rng.choice(NUMBERS))[: rng.choice([1, 4, 8])])
            refused += is_refused(*files)
            file.seek(spot)
            file.write(content[spot : spot + 8])
    assert 25 < refused < 75


def mutated(tree, rng):
    if not isinstance(tree, dict | list) or not tree:
        return rng.choice(JSON_VALUES)
    copy = tree.copy()
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    copy[key] = mutated(tree[key], rng) if rng.random() < 0.85 else rng.choice(JSON_VALUES)
    return copy


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        ("config.json", 100),
        ("preprocessor_config.json", 60),
        ("model.safetensors.index.json", 30),
        ("vocab.json", 30),
        ("added_tokens.json", 30),
        (SHARD, 50),
    ],
)
@lengthy
def test_json_values(tmp_path, name, rounds):
    folder, rng = copy_model(tmp_path), random.Random(0)
    content, data = (folder / name).read_bytes(), b""
    if name == SHARD:
        end = 8 + int.from_bytes(content[:8], "little")
        content, data = content[8:end], content[end:]
    tree, refused = json.loads(content), 0
    for _ in range(rounds):
        text = json.dumps(mutated(tree, rng)).encode()
        (folder / name).write_bytes(struct.pack("<Q", len(text)) + text + data if data else text)
        refused += is_refused(folder)
    assert refused > rounds // 4


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "merges.txt", SHARD, "a.gguf"])
def test_raw_bytes(tmp_path, name):
    folder, rng = copy_model(tmp_path), random.Random(0)
    path, refused = folder / name, 0
    content = (SINGLE if name == "a.gguf" else path).read_bytes()
    header = 8 + int.from_bytes(content[:8], "little") if name == SHARD else 60_000
    for _ in range(40):
        path.write_bytes(scrambled(content[:header], rng) + content[header:])
        refused += is_refused(path if name == "a.gguf" else folder)
    assert refused > 5


@pytest.mark.parametrize("kind", [0, 8, 9, 12])
def test_a_claimed_length_allocates_nothing(tmp_path, kind):
    array = struct.pack("<Q", 1) + b"k" + struct.pack("<IIQ", 9, kind, 2**22)
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + array + bytes(99))
    tracemalloc.start()
    try:
        assert is_refused(tmp_path / "a.gguf")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
