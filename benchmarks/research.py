"""What dropping image tokens saves, and what several samples cost.

python -m benchmarks.research [--model M --image P]
"""

from statistics import median

import jax
import jax.numpy as jnp

from benchmarks import seeded
from benchmarks.limits import least_seconds
from benchmarks.tables import print_table
from la_jax import Dropping, Locator, prompts

QUERY = prompts.detect(seeded.CLASSES)
TOKENS = 31  # as in the standard job


class Halved(Dropping):
    def keeps(self, layer: int, x: jax.Array, is_image: jax.Array) -> jax.Array | None:
        if layer != 3:
            return None
        return jnp.argsort(jnp.argsort(-jnp.linalg.norm(x, axis=1))) < is_image.sum() // 2


def main() -> None:
    plain, image, count = seeded.from_flags(__doc__)
    halved = Locator(plain.config, plain.params, plain.tokenizer, model_class=Halved)

    def time_once() -> list[float]:
        results = []
        one = least_seconds(
            lambda: results.append(plain.ask(image, QUERY, max_new_tokens=TOKENS)), tries=1
        )
        results.append(halved.ask(image, QUERY, max_new_tokens=1))
        eight = least_seconds(lambda: plain.sample(image, QUERY, 8, max_new_tokens=TOKENS), tries=1)
        return [*(result.timings["prefill"] for result in results), one, eight]

    runs = [time_once() for _ in range(1 + count)][1:]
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
