"""One short run on a corner of the demo model, which compiles and runs quickly."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from la_jax import demo, finetune
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.names import tensor_table
from la_jax.conversion import convert
from la_jax.formats import Format, Tensor
from la_jax.training import draw_shapes


def write_tiny_model(folder):
    """Its head is its embedding, as a file without a head says."""
    whole = open_checkpoint(demo.MODEL)
    sizes = {"layers": 1, "width": 32, "mlp_width": 32, "heads": 2}
    config = replace(
        whole.config,
        vision=replace(whole.config.vision, **sizes),
        language=replace(whole.config.language, **sizes, kv_heads=1, head_size=16),
    )
    tensors = {}
    for entry in tensor_table(config):
        corner = whole.tensors[entry.path].values()[tuple(map(slice, entry.shape))]
        tensors[entry.path] = Tensor(Format.F32, entry.shape, corner.ravel().view(np.uint8))
    convert(replace(whole, config=config, tensors=tensors), folder)
    (shard,) = folder.glob("*.safetensors")
    stored = load_file(shard)
    del stored["language_model.lm_head.weight"]
    save_file(stored, shard)
    (folder / "model.safetensors.index.json").unlink()


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """`words` are its command without --output; six steps of three cross the epoch's end."""
    folder = tmp_path_factory.mktemp("short")
    write_tiny_model(folder / "base")
    annotations = draw_shapes(folder / "set", 10)
    words = ["--model", str(folder / "base"), "--annotations", str(annotations)]
    words += ["--rank", "2", "--vision-rank", "2", "--classes-per-query", "1", "--steps", "6"]
    words += ["--batch-size", "3", "--micro-batch-size", "2", "--learning-rate", "1e-3"]
    words += ["--save-every", "2"]
    assert finetune.main([*words, "--output", str(folder / "run")]) == 0
    return SimpleNamespace(
        folder=folder, base=folder / "base", run=folder / "run", dataset=annotations, words=words
    )


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        capsys.readouterr()
        try:
            status = finetune.main([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
        err = capsys.readouterr().err
        errors = [line for line in err.splitlines() if line.startswith("error: ")]
        assert len(errors) == (status not in (0, 130)), err
        return SimpleNamespace(status=status, err=err, error="".join(errors))

    return command
