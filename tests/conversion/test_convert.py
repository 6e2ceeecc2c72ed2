import errno
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.errors import relative_error
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.containers import read_gguf
from la_jax.checkpoints.names import HEAD
from la_jax.config import CLASSES_PER_QUERY
from la_jax.conversion import convert, describe, huggingface, stream
from la_jax.convert import main
from la_jax.errors import CheckpointError, OutputError
from la_jax.formats import Format, Tensor
from tests.checkpoints.helpers import (
    FUSED,
    LLAMA,
    MODEL,
    SINGLE,
    assert_same_model,
    copy_model,
    refusal,
    set_json,
)
from tests.support import ROOT, small_gguf

UP = "language/layer_1/mlp/up/weight"


@pytest.fixture(scope="module")
def demo():
    return open_checkpoint(MODEL)


@pytest.fixture(scope="module")
def orbax_folder(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax") / "model.orbax"
    convert(demo, folder)
    return folder


@pytest.fixture
def small_pieces(monkeypatch):
    """Cut the demo's tensors up as a full-size model's are."""
    monkeypatch.setattr(stream, "_PIECE_WEIGHTS", 25_000)
    monkeypatch.setattr(stream, "_PIECES_AT_ONCE", 2)


def converted(checkpoint, target, *args, **kwargs):
    convert(checkpoint, target, *args, **kwargs)
    return open_checkpoint(target)


def with_values(checkpoint, path, value):
    values = np.full(checkpoint.tensors[path].shape, value, np.float32)
    tensor = Tensor(Format.F32, values.shape, values.ravel().view(np.uint8))
    return replace(checkpoint, tensors=checkpoint.tensors | {path: tensor})


def raw_tensors(folder):
    found = {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in found.items()}


def test_huggingface_to_orbax_and_back_is_bit_exact(demo, orbax_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "SHARD_BYTES", 2_000_000)
    assert main([str(orbax_folder), str(tmp_path / "back")]) == 0
    assert len(list(tmp_path.glob("back/*.safetensors"))) == 3
    assert raw_tensors(tmp_path / "back") == raw_tensors(MODEL)
    assert_same_model(open_checkpoint(tmp_path / "back"), demo)
    original, ours = (
        json.loads((f / "config.json").read_text()) for f in (MODEL, tmp_path / "back")
    )
    for key, value in original.items():
        assert value.items() <= ours[key].items() if isinstance(value, dict) else value == ours[key]


def test_orbax_alone_restores_the_parameter_tree(demo, orbax_folder):
    import orbax.checkpoint as ocp

    params = ocp.StandardCheckpointer().restore(orbax_folder / "params")
    weight = params["language"]["layer_1"]["mlp"]["up"]["weight"]
    assert weight.dtype == ml_dtypes.bfloat16
    assert np.array_equal(weight, demo.tensors[UP].values())


def test_a_tree_changed_and_saved_from_jax_is_read(orbax_folder, tmp_path):
    import jax
    import orbax.checkpoint as ocp

    folder = shutil.copytree(orbax_folder, tmp_path / "copy")
    with ocp.StandardCheckpointer() as checkpointer:
        params = jax.device_put(checkpointer.restore(folder / "params"))
        params["language"]["layer_1"]["mlp"]["up"]["weight"] *= 0
        checkpointer.save(folder / "params", params, force=True)
    tensors = open_checkpoint(folder).tensors
    assert tensors[HEAD].values().any()
    assert not tensors[UP].values().any()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_bad_orbax_checkpoints(orbax_folder, tmp_path):
    folder = shutil.copytree(orbax_folder, tmp_path / "copy")
    set_json(folder / "config.json", ["text_config", "num_hidden_layers"], 2)
    assert "more weights than config.json" in refusal(folder)
    shutil.copy(orbax_folder / "config.json", folder)
    for file in folder.glob("params/ocdbt.process_0/d/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert "cannot be restored" in refusal(folder)
    set_json(folder / "la_jax.json", ["version"], 2)
    assert "upgrade la_jax" in refusal(folder)


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("../../outside", {}, "leads out of the folder"),
        ("inside", {"shape": [2**40]}, "more weights"),
        ("inside", {"chunks": [2**40]}, "more weights"),
        ("inside", {"dtype": f"|V{2**30}"}, "more weights"),
    ],
)
def test_what_orbax_would_take_on_trust(orbax_folder, tmp_path, name, change, cause):
    folder = shutil.copytree(orbax_folder, tmp_path / "copy", ignore=lambda *_: ["params"])
    (folder / "params" / name).mkdir(parents=True)
    array = {"zarr_format": 2, "shape": [4], "chunks": [4], "dtype": "<f4", "order": "C"}
    array |= dict.fromkeys(["compressor", "fill_value", "filters"]) | change
    (folder / "params" / name / ".zarray").write_text(json.dumps(array))
    leaf = {
        "key_metadata": [{"key": name, "key_type": 2}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }
    metadata = {"tree_metadata": {str((name,)): leaf}, "use_ocdbt": False, "use_zarr3": False}
    (folder / "params/_METADATA").write_text(json.dumps(metadata))
    assert cause in refusal(folder)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_gguf_equals_locate_anything_cpp_s_own(demo, tmp_path, kind, small_pieces):
    theirs = open_checkpoint(small_gguf(f"small-{kind}.gguf"))
    assert_same_model(converted(demo, tmp_path / "a.gguf", kind), theirs)


@pytest.mark.parametrize("kind", ["q6_k", "q5_k", "q4_k"])
def test_k_quants_are_as_good_as_ggml_s(demo, tmp_path, kind, small_pieces):
    theirs = open_checkpoint(small_gguf(f"small-{kind}.gguf")).tensors
    ours = converted(demo, tmp_path / "a.gguf", kind).tensors
    for path, tensor in demo.tensors.items():
        assert ours[path].format is theirs[path].format
        mine, bound = (relative_error(t[path].values(), tensor.values()) for t in (ours, theirs))
        assert mine <= 1.05 * bound, path


def test_gguf_header_has_the_same_keys_types_and_shapes(demo, tmp_path):
    def header(path):
        reader = gguf.GGUFReader(path)
        fields = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
        return fields, {t.name: (t.tensor_type, t.shape.tolist()) for t in reader.tensors}

    # The demo's smaller group of classes would add a key that their converter does not know.
    convert(demo.asked_in_groups_of(CLASSES_PER_QUERY), tmp_path / "a.gguf", "q4_k")
    assert header(tmp_path / "a.gguf") == header(SINGLE)


def test_f32_gguf_loses_nothing(demo, tmp_path):
    wide = converted(demo, tmp_path / "a.gguf", "f32")
    assert {tensor.format for tensor in wide.tensors.values()} == {Format.F32}
    assert_same_model(converted(wide, tmp_path / "back", "bf16"), demo)


def test_blocks_of_the_right_type_are_copied(tmp_path, caplog):
    source = open_checkpoint(SINGLE)
    assert_same_model(converted(source, tmp_path / "a.gguf", "q4_k"), source)
    assert "source is quantized" not in caplog.text


def test_llama_cpp_pair_to_an_untied_folder(tmp_path, caplog):
    source = open_checkpoint(LLAMA, FUSED)
    result = converted(source, tmp_path / "out", "f32")
    assert "source is quantized" in caplog.text
    for path, tensor in source.tensors.items():
        assert np.array_equal(result.tensors[path].values(), tensor.values())
    settings = json.loads((tmp_path / "out" / "config.json").read_text())
    assert settings["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("source", "kind", "bound"), [(MODEL, "f32", 1e-6), (SINGLE, "q4_k", 0.08)]
)
def test_adapters_are_merged(tmp_path, small_pieces, source, kind, bound):
    rng, base = np.random.default_rng(0), open_checkpoint(source)
    a, b = rng.normal(size=(4, 256)).astype("f4"), rng.normal(size=(256, 4)).astype("f4") / 20
    tuned = replace(base, adapters={UP: (a, b)})
    assert "2,048 LoRA weights on 1 tensors" in describe(tuned)
    merged = converted(tuned, tmp_path / "a.gguf", kind).tensors
    assert relative_error(merged[UP].values(), base.tensors[UP].values() + b @ a) < bound
    assert np.array_equal(merged[HEAD].values(), base.tensors[HEAD].values())


@pytest.mark.parametrize(
    ("target", "kind", "value", "cause"),
    [
        ("a.gguf", "q4_k", np.nan, "NaN or infinity"),
        ("a", "f16", 1e6, "too large for F16"),
        ("a.orbax", "bf16", np.inf, "NaN or infinity"),
    ],
)
def test_unwritable_weights_leave_nothing_behind(demo, tmp_path, target, kind, value, cause):
    with pytest.raises(CheckpointError, match=cause):
        convert(with_values(demo, UP, value), tmp_path / target, kind)
    assert not list(tmp_path.iterdir())


def test_a_full_disk(demo, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stream.Stream, "pieces", fail)
    with pytest.raises(OutputError, match="No space left"):
        convert(demo, tmp_path / "a.gguf")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match=r"needs 4\.4 MB and its disk has 1\.0 kB"):
        convert(demo, tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_source_pages_are_released(tmp_path):
    source = open_checkpoint(shutil.copyfile(SINGLE, tmp_path / "source.gguf"))

    def resident_kb():
        with open("/proc/self/smaps") as maps:  # noqa: PTH123
            return int(maps.read().split(str(source.files[0]))[1].split("Rss:")[1].split()[0])

    convert(source, tmp_path / "a.gguf", "f16")
    after = resident_kb()
    assert all(tensor.data.sum() for tensor in source.tensors.values())
    assert after < resident_kb() * 0.1


def test_the_command_never_overwrites(demo, tmp_path, capsys):
    folder = copy_model(tmp_path)
    (tmp_path / "link").symlink_to(folder)
    for target in (folder, tmp_path / "link", folder / "config.json", tmp_path):
        assert main([str(folder), str(target)]) == 1
        assert "exists already" in capsys.readouterr().err
    assert_same_model(open_checkpoint(folder), demo)
    (tmp_path / "empty").mkdir()
    assert main([str(folder), str(tmp_path / "empty")]) == 0


def test_the_command_checks_its_target_before_its_source(tmp_path, capsys):
    (tmp_path / "file").touch()
    for args, cause in (
        ([str(tmp_path / "file" / "a.gguf")], "Cannot write"),
        ([str(tmp_path / "a"), "--type", "q4_k"], "a target that ends in .gguf"),
        ([str(tmp_path / "a.gguf"), "--type", "bf16"], "no type 'bf16'"),
    ):
        assert main(["absent.gguf", *args]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_layout_flag_and_default_type(tmp_path):
    assert main(["demo", str(tmp_path / "weights"), "--layout", "gguf", "--threads", "1"]) == 0
    assert read_gguf(tmp_path / "weights").tensors["lm.output.weight"].format is Format.Q8_0


def test_description_needs_no_jax():
    code = "import sys, la_jax.convert as c; sys.exit(c.main() or 'jax' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, SINGLE], cwd=ROOT, text=True)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert lines[0] == "layout locate-anything.cpp"
    assert "weights 2,179,280 in 74 tensors" in lines
    assert "language Q4_K 22 1,437,696 808.7 kB" in lines
    assert any(line.startswith("memory 3.8 MB of weights") for line in lines)


@pytest.mark.parametrize("name", ["out.gguf", "out"])
def test_a_target_that_appears_meanwhile_is_kept(demo, tmp_path, monkeypatch, name):
    def appear(*_):
        (tmp_path / name).write_text("theirs")

    monkeypatch.setattr("la_jax.conversion.clear_leftovers", appear)
    with pytest.raises(OutputError, match="appeared while converting"):
        convert(demo, tmp_path / name)
    assert (tmp_path / name).read_text() == "theirs" and (tmp_path / f"{name}.new").exists()


def test_weights_that_are_not_finite_are_not_copied(demo, tmp_path):
    tensor = demo.tensors[UP]
    damaged = replace(tensor, data=np.full_like(tensor.data, 0xFF))
    with pytest.raises(CheckpointError, match=f"{UP} holds NaN"):
        convert(replace(demo, tensors={**demo.tensors, UP: damaged}), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["x.onnx", "x.safetensors", "x.PT"])
def test_a_suffix_of_another_format_is_refused(tmp_path, capsys, name):
    assert main(["demo", str(tmp_path / name)]) == 1
    assert ".gguf" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_folder_is_called_a_folder(tmp_path, capsys):
    assert main(["demo", str(tmp_path / "model-v1.5")]) == 0
    assert "a Hugging Face folder" in capsys.readouterr().err
