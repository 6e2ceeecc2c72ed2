"""A short version of benchmarks/finetune_shape.py, over the quantized base."""

import json

from benchmarks.finetune_shape import FLAGS as RECIPE
from benchmarks.finetune_shape import keeps_the_old, skill
from la_jax import detect
from la_jax.data.shapes import NEW_SHAPE
from la_jax.evaluation import read_dataset
from la_jax.training import draw_shapes, read_log
from tests.support import slow, small_gguf

FLAGS = f"{RECIPE} --steps 600 --holdout 10 --validate-every 400"


@slow
def test_lora_learns_a_new_shape_and_keeps_the_old(command, tmp_path):
    base, annotations = small_gguf("small-q4_k.gguf"), draw_shapes("training", 600)
    held_out = read_dataset(draw_shapes("held-out", 30, seed=2))
    words = "--model", base, "--annotations", annotations, "--output", "run"
    assert command(*words, *FLAGS.split()).status == 0

    before, after = (skill(model, held_out) for model in (base, "run"))
    # Short runs vary widely with the CPU's and the compiler's rounding.
    assert before.new < 0.05 and after.new > 0.25
    assert keeps_the_old(before, after)
    scores = {
        entry["step"]: entry["validation"] for entry in read_log("run") if "validation" in entry
    }
    assert list(scores) == [0, 400, 600] and scores[600] > scores[0]

    # What detect finds with the run is a dataset to train on.
    words = [
        "--model",
        "run",
        "--input",
        "held-out",
        "--classes",
        NEW_SHAPE,
        "--coco",
        "found.json",
    ]
    assert detect.main(words) == 0
    found = json.loads((tmp_path / "found.json").read_text())["annotations"]
    assert len(found) > 10
    words = (
        "--model",
        base,
        "--annotations",
        "found.json",
        "--images",
        "held-out",
        "--output",
        "next",
    )
    assert command(*words, *FLAGS.split(), "--holdout", 0, "--steps", 1).status == 0
