"""The time and memory of a LoRA step of the official recipe, on one image of 448x448.

    python -m benchmarks.finetune_step --model standin-q4_k.gguf

Ends with status 1 if it takes 16 GB or more.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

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


def write_set(folder: Path) -> Path:
    """What a step costs does not depend on what the image shows."""
    noise = np.random.default_rng(0).integers(256, size=(448, 448, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / "noise.png")
    question = prompts.detect(["cat", "remote"]).text
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": ANSWER}]
    path = folder / "set.jsonl"
    path.write_text(json.dumps({"image": "noise.png", "conversations": turns}))
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--steps", type=int, default=2, help="the first includes compiling")
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "la_jax.finetune", "--model", args.model]
        command += ["--annotations", write_set(folder), "--output", folder / "run"]
        whole = measure([*command, "--steps", args.steps, "--batch-size", args.batch_size])
        steps = read_log(folder / "run")
        saved = [
            file for file in folder.glob(f"run/checkpoints/{args.steps}/**/*") if file.is_file()
        ]
        saved_gb = sum(file.stat().st_size for file in saved) / 1e9
    print_table(
        ["Step", "Seconds", "Loss"],
        [(step["step"], f"{step['seconds']:.1f}", f"{step['loss']:.3f}") for step in steps],
    )
    print(
        f"{whole.seconds:.0f} s in all, peak {whole.peak_gb:.1f} GB, checkpoint {saved_gb:.2f} GB"
    )
    return int(whole.peak_gb >= LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main())
