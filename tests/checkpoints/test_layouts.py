import json
import math
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.errors import relative_error
from la_jax.checkpoints import huggingface, open_checkpoint
from la_jax.checkpoints.containers import read_gguf
from la_jax.checkpoints.names import EMBEDDING, HEAD, tensor_table
from la_jax.config import Config
from la_jax.formats import Format, Tensor
from tests.checkpoints.helpers import (
    FUSED,
    LLAMA,
    MODEL,
    SINGLE,
    SPLIT,
    assert_same_model,
    copy_model,
    refusal,
    rewrite_gguf,
    set_json,
)
from tests.support import ROOT, reference


@pytest.fixture(scope="module")
def demo():
    return open_checkpoint(MODEL)


def unshard(folder, without=()):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
        shard.unlink()
    (folder / huggingface.INDEX).unlink()
    save_file({k: v for k, v in tensors.items() if k not in without}, folder / huggingface.WEIGHTS)


def test_tensors_equal_those_of_the_safetensors_package(demo):
    stored = {k: v for shard in MODEL.glob("*.safetensors") for k, v in load_file(shard).items()}
    for entry in tensor_table(demo.config):
        tensor = demo.tensors[entry.path]
        assert tensor.data.tobytes() == stored.pop(entry.names["huggingface"]).tobytes()
        assert not tensor.data.flags.writeable
    assert not stored
    assert demo.tensors["vision/patch_embed/weight"].shape == (96, 3 * 14 * 14)


def test_header_equals_that_of_the_gguf_package():
    ours, theirs = read_gguf(LLAMA), gguf.GGUFReader(LLAMA)
    for key, field in theirs.fields.items():
        if not key.startswith("GGUF."):
            assert ours.fields.get(key) == pytest.approx(field.contents()), key
    assert len(ours.tensors) == len(theirs.tensors)
    for tensor in theirs.tensors:
        mine = ours.tensors[tensor.name]
        assert mine.format.name == tensor.tensor_type.name
        assert mine.shape == tuple(reversed(tensor.shape.tolist()))
        assert mine.data.tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize("files", [(SINGLE,), (LLAMA, FUSED), (LLAMA, SPLIT)])
def test_every_layout_holds_the_same_model(demo, files):
    checkpoint = open_checkpoint(*files)
    assert (checkpoint.config, checkpoint.files) == (demo.config, files)
    assert vars(checkpoint.tokenizer) == vars(demo.tokenizer)
    for path, tensor in demo.tensors.items():
        other = checkpoint.tensors[path]
        bound = 0.1 if other.format.block_weights > 1 else 0
        assert relative_error(other.values(), tensor.values()) <= bound, path


def test_the_table_names_all_of_the_published_model():
    folder = reference("published")
    config, _ = huggingface.read_description(folder)
    index, table = json.loads((folder / huggingface.INDEX).read_text()), tensor_table(config)
    assert {entry.names["huggingface"] for entry in table} == index["weight_map"].keys()
    assert 2 * sum(math.prod(entry.shape) for entry in table) == index["metadata"]["total_size"]
    assert (config.tokens.none, config.tokens.end) == (4064, 151645)
    assert config == Config.locate_anything_3b()


@pytest.mark.parametrize("as_pairs", [False, True])
def test_single_file_with_only_tokenizer_json(demo, tmp_path, as_pairs):
    folder = copy_model(tmp_path)
    unshard(folder)
    added = json.loads((folder / "added_tokens.json").read_text())
    model = {
        "type": "BPE",
        "vocab": json.loads((folder / "vocab.json").read_text(encoding="utf-8")),
        "merges": [merge.split(" ") if as_pairs else merge for merge in demo.tokenizer.merges],
    }
    tokens = [{"id": added[token], "content": token} for token in sorted(added)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": tokens, "model": model}))
    for name in ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json"):
        (folder / name).unlink()
    assert_same_model(open_checkpoint(folder), demo)
    assert_same_model(open_checkpoint(folder / "model.safetensors"), demo)


def test_folder_saved_on_windows_by_a_newer_transformers(demo, tmp_path):
    folder = copy_model(tmp_path)
    (folder / "added_tokens.json").unlink()
    rope = {"rope_type": "default", "rope_theta": 1000000}
    set_json(folder / "config.json", ["text_config", "rope_theta"], None)
    set_json(folder / "config.json", ["text_config", "rope_parameters"], rope)
    for path in (folder / "config.json", folder / "merges.txt"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert_same_model(open_checkpoint(folder), demo)


def test_head_is_the_embedding_only_when_absent_and_tied(demo, tmp_path):
    assert demo.tensors[HEAD] is not demo.tensors[EMBEDDING]
    folder = copy_model(tmp_path)
    unshard(folder, without={"language_model.lm_head.weight"})
    tensors = open_checkpoint(folder).tensors
    assert tensors[HEAD] is tensors[EMBEDDING]
    set_json(folder / "config.json", ["text_config", "tie_word_embeddings"], False)
    assert "lacks the tensor 'language_model.lm_head.weight'" in refusal(folder)


def test_other_alignment_and_nested_arrays(tmp_path):
    extra = {"general.notes": [[1, 2], [3]]}
    changed = rewrite_gguf(SINGLE, tmp_path / "a.gguf", extra, alignment=4096)
    assert_same_model(open_checkpoint(changed), open_checkpoint(SINGLE))


def test_split_projections_of_mixed_types(demo, tmp_path):
    name = "v.blk.0.attn_v.weight"
    tensor = read_gguf(SPLIT).tensors[name]
    wide = Tensor(Format.F32, tensor.shape, tensor.values().ravel().view(np.uint8))
    mmproj = rewrite_gguf(SPLIT, tmp_path / "m.gguf", tensors={name: wide})
    path = "vision/block_0/wqkv/weight"
    fused = open_checkpoint(LLAMA, mmproj).tensors[path]
    assert np.array_equal(fused.values(), demo.tensors[path].values())


def test_the_one_mmproj_beside_the_model_is_found(tmp_path):
    model = shutil.copyfile(LLAMA, tmp_path / "model.gguf")
    assert "needs one mmproj file (beside it: none)" in refusal(model)
    mmproj = shutil.copyfile(SPLIT, tmp_path / "mmproj-a.gguf")
    (tmp_path / "._mmproj-a.gguf").write_text("macOS leaves these")
    assert open_checkpoint(model).files == open_checkpoint(tmp_path).files == (model, mmproj)
    shutil.copyfile(FUSED, tmp_path / "mmproj-b.gguf")
    assert "mmproj-a.gguf, mmproj-b.gguf" in refusal(model)


def test_demo_says_what_it_knows_and_a_folder_cannot_shadow_it(demo, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert open_checkpoint("demo").files == demo.files
    for shape in ("four shapes", "red square", "green circle", "blue triangle", "yellow ring"):
        assert shape in caplog.text
    assert "holds no config.json" in refusal("./demo")


def test_opening_imports_nothing_slow():
    code = (
        "import sys; from la_jax.checkpoints import open_checkpoint; open_checkpoint(sys.argv[1]);"
        "print(*{'jax', 'gguf', 'huggingface_hub', 'tokenizers', 'orbax'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code, SINGLE], cwd=ROOT).strip()
