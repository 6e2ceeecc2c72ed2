"""What each method trains, and how a run finds its base again."""

import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

from la_jax import Locator, convert, demo, load, unpack
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.finetuned import describe_base
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.errors import CheckpointError
from la_jax.runs.processes import Team
from la_jax.training import Recipe, read_training_set, train
from la_jax.training.checkpoints import TrainingFolder
from la_jax.training.step import join, trainable_shapes
from tests.checkpoints.helpers import set_json
from tests.support import lengthy

QUERIES = "language/layer_0/attention/q/weight"


def effective(checkpoint):
    values = {path: tensor.values() for path, tensor in checkpoint.tensors.items()}
    return values | {path: values[path] + b @ a for path, (a, b) in checkpoint.adapters.items()}


def changed(checkpoint, base):
    now, before = effective(checkpoint), effective(base)
    return {path for path in now if not np.array_equal(now[path], before[path])}


def edit_record(run, change):
    record = json.loads((run / "finetune.json").read_text())
    change(record)
    (run / "finetune.json").write_text(json.dumps(record))


@pytest.fixture
def copied(short, tmp_path):
    """A run and its base that were moved together, the old place being gone."""
    run, base = (shutil.copytree(each, tmp_path / each.name) for each in (short.run, short.base))
    edit_record(run, lambda record: record["base"].update(model=str(tmp_path / "gone")))
    return run, base


def test_the_default_is_the_official_recipe():
    base = open_checkpoint(demo.MODEL)
    projector = {path for path in base.tensors if path.startswith("projector/")}
    assert trainable_shapes(base, Recipe(method="projector")).keys() == projector
    shapes = trainable_shapes(base, Recipe())
    adapted = {path.split("/")[-3] for path in shapes.keys() - projector}
    assert adapted == {"q", "k", "v", "o", "gate", "up", "down"}
    assert len(shapes) == len(projector) + 3 * 7 * 2
    assert shapes["language/layer_2/attention/k/weight/lora_a"] == (64, 256)
    assert shapes["language/layer_2/attention/k/weight/lora_b"] == (64, 64)


def test_lora_changes_the_projector_and_the_layers_matrices(short):
    run, base = open_checkpoint(short.run), open_checkpoint(short.base)
    projector = {path for path in base.tensors if path.startswith("projector/")}
    assert len(run.adapters) == 7 + 4
    assert changed(run, base) == projector | run.adapters.keys()


def test_converting_a_run_merges_its_adapters(short, tmp_path):
    assert convert.main([str(short.run), str(tmp_path / "merged"), "--type", "f32"]) == 0
    merged, expected = open_checkpoint(tmp_path / "merged"), effective(open_checkpoint(short.run))
    assert not merged.adapters and QUERIES in changed(merged, open_checkpoint(short.base))
    for path, tensor in merged.tensors.items():
        np.testing.assert_allclose(tensor.values(), expected[path], atol=1e-6)


def test_a_run_is_written_as_a_peft_adapter(short, tmp_path):
    assert convert.main([str(short.run), str(tmp_path), "--layout", "peft"]) == 0
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (tmp_path.parent / settings["base_model_name_or_path"]).samefile(short.base)
    assert (settings["r"], settings["lora_alpha"]) == (2, 4)
    assert settings["modules_to_save"] == ["mlp1.0", "mlp1.1", "mlp1.3"]
    assert "vision_model.encoder.blocks.0.wqkv" in settings["target_modules"]
    stored = load_file(tmp_path / "adapter_model.safetensors")
    assert len(stored) == 2 * (7 + 4) + 6
    name = "base_model.model.language_model.model.layers.0.self_attn.k_proj.lora_B.weight"
    assert stored[name].shape == (16, 2)
    assert not changed(open_checkpoint(tmp_path), open_checkpoint(short.run))


def test_a_run_over_an_adapter_remembers_the_base_that_was_given(short, tmp_path):
    adapter, run, both = (tmp_path / name for name in ("adapter", "run", "both"))
    assert convert.main([str(short.run), str(adapter), "--layout", "peft"]) == 0
    set_json(adapter / "adapter_config.json", ["base_model_name_or_path"], None)
    a, b = np.random.default_rng(0).normal(size=(2, 3, 32)).astype(np.float32)
    start, folder = open_checkpoint(adapter, base=short.base), TrainingFolder(run, Team())
    folder.begin({}, describe_base(start, adapter, None, run, short.base), False)
    folder.save(1, {f"{QUERIES}/lora_a": a, f"{QUERIES}/lora_b": b.T}, {"position": np.array(0)})
    assert changed(open_checkpoint(run), start) == {QUERIES}
    assert convert.main([str(run), str(both), "--layout", "peft"]) == 0  # with two ranks
    assert not changed(open_checkpoint(both), open_checkpoint(run))


def test_what_peft_cannot_hold_is_refused(short, tmp_path, capsys):
    whole = {QUERIES.replace("weight", "bias"): np.ones(32, np.float32)}
    for source, cause in (
        (short.base, "is no LoRA run"),
        (saved_run(tmp_path / "run", short.run, whole), "q_proj is both adapted and trained whole"),
    ):
        assert convert.main([str(source), str(tmp_path / "adapter"), "--layout", "peft"]) == 1
        assert cause in capsys.readouterr().err


@lengthy
def test_a_run_is_trained_further_in_full_and_loads_as_it_was_trained(short, tmp_path):
    recipe = Recipe(method="full", steps=1, batch_size=1, classes_per_query=1, learning_rate=1e-6)
    live = train(short.run, read_training_set(short.dataset), tmp_path, recipe)
    run, parent = open_checkpoint(tmp_path), open_checkpoint(short.run)
    assert changed(run, parent) == parent.tensors.keys() and not run.adapters
    assert run.tensors[HEAD] is run.tensors[EMBEDDING]
    trained, before = flatten_dict(live.params, sep="/"), effective(parent)
    trained[HEAD] = trained[EMBEDDING]
    for path, tensor in run.tensors.items():
        assert np.array_equal(tensor.values(), trained[path])
        np.testing.assert_allclose(tensor.values(), before[path], atol=2e-6)  # one step of Adam
    assert live.files == run.files


def saved_run(folder, model, weights):
    run = TrainingFolder(folder, Team())
    run.begin({}, describe_base(open_checkpoint(model), model, None, folder), False)
    run.save(1, weights, {"position": np.array(0)})
    return folder


def test_adapters_add_to_those_of_a_run(short, tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 32)).astype(np.float32)
    weights = {f"{QUERIES}/lora_a": a, f"{QUERIES}/lora_b": b.T}
    in_training = flatten_dict(join(load(short.run)[1], weights), sep="/")[QUERIES]
    loaded = flatten_dict(Locator.load(saved_run(tmp_path, short.run, weights)).params, sep="/")
    assert loaded[QUERIES].a.shape == (2 + 3, 32)
    np.testing.assert_allclose(unpack(loaded[QUERIES]), unpack(in_training), atol=1e-5)


def test_a_base_from_the_hub_is_pinned_to_its_commit(hub, tmp_path):
    weights = {"projector/fc1/bias": np.ones(256, np.float32)}
    run = saved_run(tmp_path / "run", "org/llama:q4_k", weights)
    commit = hub.commits["main"]
    hub.commits |= {"old": commit, "main": "c" * 40}
    assert all(
        commit in file.parts for file in open_checkpoint(run).files if file.suffix == ".gguf"
    )


def test_a_base_is_found_after_moving_with_its_run(short, copied):
    run, base = copied
    (base / "config.json").touch()
    assert not changed(open_checkpoint(run), open_checkpoint(short.run))


def test_a_lost_base_is_named_and_can_be_given_again(short, copied, command):
    run, base = copied
    moved = base.rename(base.with_name("elsewhere"))
    with pytest.raises(CheckpointError, match=r"gone.*base\.model in .*finetune\.json"):
        open_checkpoint(run)
    assert command(*short.words, "--model", moved, "--output", run).status == 0
    assert moved / "config.json" in open_checkpoint(run).files


def test_a_changed_base_is_refused(copied):
    run, base = copied
    (shard,) = base.glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(CheckpointError, match="has changed"):
        open_checkpoint(run)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda record: record.update(version=2), "upgrade la_jax"),
        (lambda record: record.update(lora_scale="two"), "lora_scale"),
        (lambda record: record.update(base={}), "names no base.model"),
        (lambda record: record["base"].update(model_from_run=".", model="."), "cannot be opened"),
    ],
)
def test_bad_records(copied, change, cause):
    edit_record(copied[0], change)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(copied[0])


def test_a_run_without_a_whole_checkpoint(copied):
    run, _ = copied
    shutil.rmtree(run / "checkpoints/6/weights")
    (run / "checkpoints/6/state").rename(run / "checkpoints/6/weights")
    with pytest.raises(CheckpointError, match="does not fit its base"):
        open_checkpoint(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(CheckpointError, match="no checkpoint yet"):
        open_checkpoint(run)
