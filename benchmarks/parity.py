"""Full-size arithmetic, on the stand-in checkpoint that the golden arrays were made with.

    python -m benchmarks.parity --folder STANDIN --photos PHOTOS --gguf q8_0.gguf q4_k.gguf

PHOTOS holds cats_448.png and kitchen.jpg. The exit status is 1 if any check fails.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import la_jax
from benchmarks.first_step import first_step
from benchmarks.tables import print_table
from la_jax import prompts
from la_jax.checking.answers import PUBLISHED
from la_jax.checking.arithmetic import relative_error
from la_jax.config import Precision

GOLDEN = Path(__file__).parent.parent / "tests" / "data" / "standin"
CATS, CLASSES = "cats_448.png", PUBLISHED.classes
FIXED_ANSWER = (
    "<ref>cat</ref><box><100><100><400><900></box><box><500><50><950><750></box>"
    "<ref>remote</ref><box><60><150><270><250></box><box><520><160><580><390></box><|im_end|>"
)


class Check(NamedTuple):
    model: str
    what: str
    found: str
    holds: bool


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True, help="in the Hugging Face layout")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--gguf", nargs="*", type=Path, default=[])
    args = parser.parse_args()
    checks = [*exact_against_golden(args.folder, args.photos)]
    for model in args.folder, *args.gguf:
        checks += [tuned_against_exact(model, args.photos), *fixed_answers(model, args.photos)]
    print_table(Check._fields, checks)
    return int(not all(check.holds for check in checks))


def stages(model: Path, precision: Precision, image: Path, prompt: str) -> dict[str, np.ndarray]:
    config, params, tokenizer = la_jax.load(model, precision=precision)
    return first_step(config, params, la_jax.prepare(config, tokenizer, image, prompt))


def exact_against_golden(folder: Path, photos: Path) -> Iterator[Check]:
    for photo in photos / CATS, photos / "kitchen.jpg":
        golden = np.load(GOLDEN / f"layers_{photo.stem}.npz")
        ours = stages(folder, "exact", photo, str(golden["prompt"]))
        worst = max(
            relative_error(
                ours[name][..., ::16] if "logits" in name else ours[name][::37, ::4], golden[name]
            )
            for name in set(golden) - {"prompt", "prompt_ids", "grid"}
        )
        yield Check(
            folder.name, f"exact, worst stage on {photo.name}", f"{worst:.1e}", worst < 1e-3
        )


def tuned_against_exact(model: Path, photos: Path) -> Check:
    job = photos / CATS, prompts.detect(CLASSES).text
    tuned, exact = stages(model, "tuned", *job), stages(model, "exact", *job)
    error = relative_error(tuned["lm_final"], exact["lm_final"])
    return Check(model.name, "tuned against exact, lm_final", f"{error:.2%}", error < 0.03)


def fixed_answers(model: Path, photos: Path) -> Iterator[Check]:
    locator = la_jax.Locator.load(model)
    scene = locator.encode(photos / CATS)
    for mode in "slow", "fast", "hybrid", "verified":
        result = locator.detect(scene, CLASSES, mode=mode, max_new_tokens=64)
        holds = result.answer == FIXED_ANSWER
        yield Check(model.name, f"tuned, fixed answer in {mode}", f"{result.steps} steps", holds)


if __name__ == "__main__":
    sys.exit(main())
