"""Check and time the GPU path on seeded weights. It needs no download.

    python -m benchmarks.gpu

The exit status is 1 if a parity check fails. `--device cpu --layers 1` rehearses it without a GPU.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp

import la_jax
from benchmarks import golden, seeded
from benchmarks.first_step import first_step
from benchmarks.limits import least_seconds, step_bytes
from benchmarks.many_queries import QUERY, tokens_per_second
from benchmarks.tables import print_table
from la_jax import LaJaxError, Locator, demo
from la_jax.checking.arithmetic import operation_parts, relative_error
from la_jax.checkpoints import Checkpoint
from la_jax.formats import Format
from la_jax.ops.devices import find_devices


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--layers", type=int, help="in each tower (default: as in the real model)")
    args = parser.parse_args()
    logging.getLogger("la_jax.result").setLevel(logging.ERROR)  # answers are cut short on purpose
    try:
        device = find_devices(args.device)[0]
    except LaJaxError as error:
        parser.exit(1, f"error: {error}\n")
    config = seeded.real_config()
    if args.layers:
        vision = replace(config.vision, layers=args.layers)
        language = replace(config.language, layers=args.layers)
        config = replace(config, vision=vision, language=language)
    checkpoint = seeded.checkpoint(Format.Q4_K, config)

    checks = list(parity(checkpoint, device))
    locator = seeded.locator(checkpoint, device)
    with jax.default_device(device):
        checks += operations(locator)
    print_table(["Check", "Found", "Holds"], checks)
    print_table([locator.backend, ""], timings(locator, device))
    return int(not all(holds for *_, holds in checks))


def parity(checkpoint: Checkpoint, device: jax.Device) -> Iterator[tuple[str, str, bool]]:
    exact = golden.share_kept(
        Locator.load(demo.MODEL, precision="exact", device=device), golden.GUARDED
    )
    yield "golden answers kept by `exact`", f"{exact:.1%}", exact == 1
    tuned = golden.share_kept(Locator.load(demo.MODEL, device=device), golden.GUARDED)
    yield "golden answers kept by `tuned`", f"{tuned:.1%}", tuned >= 0.97

    inputs = la_jax.prepare(checkpoint.config, checkpoint.tokenizer, seeded.image(), QUERY)
    locators = (seeded.locator(checkpoint, device, precision) for precision in ("tuned", "exact"))
    error = relative_error(
        *(first_step(each.config, each.params, inputs)["lm_final"] for each in locators)
    )
    yield "full size, `tuned` against `exact`", f"{error:.2%}", error < 0.03


def operations(locator: Locator) -> Iterator[tuple[str, str, bool]]:
    for name, find in operation_parts(locator.config, locator.params):
        finding = find()
        yield f"{name}, against NumPy", finding.text, finding.verdict == "ok"


def timings(locator: Locator, device: jax.Device) -> Iterator[tuple[str, str]]:
    budget = seeded.BUDGETS["hybrid"]
    for name, side in ("the standard job", 448), ("5,476 patches", 1036):
        image = seeded.image(side, side)
        seconds = least_seconds(lambda: locator.ask(image, QUERY, max_new_tokens=budget), 3)  # noqa: B023
        yield name, f"{seconds:.3f} s"

    items = [(seeded.image(seed=seed), QUERY) for seed in range(32)]
    seconds = least_seconds(lambda: list(locator.ask_many(items, max_new_tokens=budget)), 2)
    yield "images a second in batches", f"{len(items) / seconds:.1f}"

    rate = max(
        tokens_per_second(locator.ask_many(items[:1], mode="slow", max_new_tokens=100))
        for _ in range(3)
    )
    filler, total = jnp.ones(2**27, device=device), jax.jit(jnp.sum)
    bandwidth = filler.nbytes / least_seconds(lambda: total(filler).block_until_ready(), 20)
    yield "single-token step", f"{1000 / rate:.2f} ms"
    yield (
        "its share of the measured bandwidth",
        f"{step_bytes(locator.params) * rate / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
    )


if __name__ == "__main__":
    sys.exit(main())
