"""What dropping image tokens saves, and what several samples cost.

python -m benchmarks.research [--model M --image P]
"""

import argparse
import logging
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp

from benchmarks import seeded
from benchmarks.limits import least_seconds
from benchmarks.tables import print_table
from la_jax import Dropping, Locator, prompts
from la_jax.formats import Format

QUERY = prompts.detect(seeded.CLASSES)
TOKENS = 31  # as in the standard job


class Halved(Dropping):
    def keeps(self, layer: int, x: jax.Array, is_image: jax.Array) -> jax.Array | None:
        if layer != 3:
            return None
        return jnp.argsort(jnp.argsort(-jnp.linalg.norm(x, axis=1))) < is_image.sum() // 2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path, help="default: seeded q8_0 weights of the real size")
    parser.add_argument("--image", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("la_jax").setLevel(logging.ERROR)  # answers are cut short on purpose
    plain = (
        Locator.load(args.model)
        if args.model
        else seeded.locator(seeded.checkpoint(Format.Q8_0), jax.devices()[0])
    )
    halved = Locator(plain.config, plain.params, plain.tokenizer, model_class=Halved)
    image = args.image or seeded.image()

    def time_once() -> list[float]:
        results = []
        one = least_seconds(
            lambda: results.append(plain.ask(image, QUERY, max_new_tokens=TOKENS)), tries=1
        )
        results.append(halved.ask(image, QUERY, max_new_tokens=1))
        eight = least_seconds(lambda: plain.sample(image, QUERY, 8, max_new_tokens=TOKENS), tries=1)
        return [*(result.timings["prefill"] for result in results), one, eight]

    runs = [time_once() for _ in range(1 + args.runs)][1:]
    whole, half, one, eight = map(median, zip(*runs, strict=True))
    rows = {
        "prefill, and with half the image tokens after layer 2": (whole, half),
        "one answer, and eight samples": (one, eight),
    }
    print_table(
        ["Seconds", "First", "Second", "Ratio"],
        ([name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"] for name, (a, b) in rows.items()),
    )


if __name__ == "__main__":
    main()
