"""What scenes, batches and `verified` gain, and how near `tuned` batches come to single runs.

python -m benchmarks.many_queries [--model M --image P]
"""

from collections.abc import Iterable
from statistics import median

from benchmarks import golden, seeded
from benchmarks.limits import least_seconds
from benchmarks.tables import print_table
from la_jax import LaJaxError, Locator, Result, Scene, demo, prompts
from la_jax.processing.images import ImageLike

QUERY = prompts.detect(seeded.CLASSES)


def main() -> None:
    locator, image, count = seeded.from_flags(__doc__)
    scene = locator.encode(image)
    runs = [time_once(locator, image, scene) for _ in range(1 + count)][1:]
    print_table(
        ["", "Median"], ([name, f"{median(run[name] for run in runs):.2f}"] for name in runs[0])
    )
    print_table(["Demo model", "Runs"], agreement())


def time_once(locator: Locator, image: ImageLike, scene: Scene) -> dict[str, float]:
    def seconds(subject: ImageLike | Scene) -> float:
        budget = seeded.BUDGETS["hybrid"]
        return least_seconds(lambda: locator.ask(subject, QUERY, max_new_tokens=budget), tries=1)

    def rate(count: int, mode: str) -> float:
        answers = locator.ask_many([(scene, QUERY)] * count, count, mode=mode, max_new_tokens=31)
        return tokens_per_second(answers)

    return {
        "first query, s": seconds(image),
        "second query on the scene, s": seconds(scene),
        "`slow`, one query, tokens/s": rate(1, "slow"),
        "`slow`, eight together, tokens/s": rate(8, "slow"),
        "`verified`, one query, tokens/s": rate(1, "verified"),
    }


def tokens_per_second(answers: Iterable[Result | LaJaxError]) -> float:
    results = [answer for answer in answers if isinstance(answer, Result)]
    seconds = sum(result.timings["decode"] for result in results)
    return sum(len(result.token_ids) for result in results) / seconds


def agreement() -> list[tuple[str, str]]:
    locator, same = Locator.load(demo.MODEL), 0
    for settings, runs in golden.by_options(golden.GUARDED):
        alone, together = (
            locator.ask_many([*map(golden.question, runs)], size, **settings) for size in (1, 8)
        )
        same += sum(
            isinstance(one, Result)
            and isinstance(other, Result)
            and one.token_ids == other.token_ids
            for one, other in zip(alone, together, strict=True)
        )
    slow = [run for run in golden.GUARDED if run["mode"] == "slow"]
    verified = (
        locator.ask(*golden.question(run), **golden.options(run) | {"mode": "verified"})
        for run in slow
    )
    steps = sum(result.steps for result in verified), sum(run["steps"] for run in slow)
    return [
        ("`tuned`: equal tokens in batches of 8 and alone", f"{same} of {len(golden.GUARDED)}"),
        ("steps of `verified` and of `slow`", "{} and {}".format(*steps)),
    ]


if __name__ == "__main__":
    main()
