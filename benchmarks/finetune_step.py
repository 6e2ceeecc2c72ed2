"""The time and memory of a LoRA step of the official recipe, on one image of 448x448.

    python -m benchmarks.finetune_step --model standin-q4_k.gguf

Ends with status 1 if it takes 16 GB or more.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.process import measure
from benchmarks.tables import print_table
from la_jax import prompts
from la_jax.training import read_log

LIMIT_GB = 16
ANSWER = (
    "<ref>cat</ref><box><7><113><495><990></box><box><540><52><998><775></box>"
    "<ref>remote</ref><box><62><154><274><245></box><box><521><160><578><389></box>"
)


def write_set(folder: Path, images: int = 1) -> Path:
    """What a step costs does not depend on what the image shows."""
    question = prompts.detect(["cat", "remote"]).text
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": ANSWER}]
    lines = []
    for seed in range(images):
        noise = np.random.default_rng(seed).integers(256, size=(448, 448, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{seed}.png")
        lines.append(json.dumps({"image": f"{seed}.png", "conversations": turns}))
    (path := folder / "set.jsonl").write_text("\n".join(lines))
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=Path)
    parser.add_argument("--steps", type=int, default=3, help="the first includes compiling")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument(
        "--images", type=int, default=1, help="with as many as steps, no image comes twice"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "la_jax.finetune", "--model", args.model.resolve()]
        command += ["--annotations", write_set(folder, args.images), "--output", folder / "run"]
        whole = measure([*command, "--steps", args.steps, "--batch-size", args.batch_size])
        steps = read_log(folder / "run")
        saved = filter(Path.is_file, folder.glob(f"run/checkpoints/{args.steps}/**/*"))
        saved_gb = sum(file.stat().st_size for file in saved) / 1e9
    first, *later = (step["seconds"] for step in steps)
    figures = first, median(later or [first]), whole.peak_gb, saved_gb
    losses = ", ".join(f"{step['loss']:.3f}" for step in steps)
    header = ["First step, s", "Later steps, s", "Peak, GB", "Checkpoint, GB", "Losses"]
    print_table(header, [[*(f"{each:.1f}" for each in figures), losses]])
    return int(whole.peak_gb >= LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main())
