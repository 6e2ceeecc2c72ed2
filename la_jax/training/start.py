"""Starting or resuming a run. All that needs no model is checked before JAX is imported."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from la_jax.checkpoints import finetuned
from la_jax.config import Precision, check_count
from la_jax.data.dataset import Dataset
from la_jax.errors import DatasetError, OptionError, TrainingError, install_extra
from la_jax.evaluation.run import Progress
from la_jax.files.digests import file_digest
from la_jax.prompts import category_set
from la_jax.runs.identity import UNRECORDED
from la_jax.runs.processes import Team
from la_jax.runtime.settings import keep_compiled_programs
from la_jax.training.checkpoints import TrainingFolder, stored_identity
from la_jax.training.data import Loader, showable, visual_share
from la_jax.training.recipe import BY_BASE, Recipe
from la_jax.training.split import Split, split

if TYPE_CHECKING:
    import jax

    from la_jax.locator import Locator


log = logging.getLogger("la_jax.training")

SAVE_EVERY = 200


def train(
    model: "str | PathLike[str] | Locator",
    dataset: Dataset,
    output: str | PathLike[str],
    recipe: Recipe = Recipe(),  # noqa: B008 (it is frozen)
    *,
    validation: Dataset | None = None,
    validate_every: int | None = None,
    save_every: int = SAVE_EVERY,
    micro_batch_size: int | None = None,
    patience: int | None = None,
    shard: bool = False,
    tensorboard: bool = False,
    progress: Progress | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    mmproj: str | PathLike[str] | None = None,
    revision: str | None = None,
    precision: Precision = "tuned",
    vision_precision: Precision | None = None,
    device: "str | jax.Device" = "auto",
    max_patches: int | None = None,
    max_side: int | None = None,
    base: str | PathLike[str] | None = None,
) -> "Locator":
    """Fine-tune `model` in the folder `output`, or resume the run there; give the tuned model.

    That has the latest weights, unless validation found them clearly worse than the best.

    A `Locator` is trained with its edits and its weights as they are. `loss(logits, targets)` gives
    a number for each token, and an optax `optimizer` replaces the recipe's.

    The keywords from `mmproj` on are those of `Locator.load`, for a name. All processes that
    `jax.distributed` has joined must make the same call.
    """
    counts: dict[str, Any] = {
        "validate_every": validate_every,
        "save_every": save_every,
        "patience": patience,
        "micro_batch_size": micro_batch_size,
    }
    for name, count in (*counts.items(), ("max_patches", max_patches)):
        check_count(name, 1 if count is None else count)
    _check_installed(tensorboard)
    # What is left open is taken from a stored run, whose defaults may have been others.
    stored = stored_identity(Path(output))
    recipe = recipe.filled(stored)
    dataset, validation, files = data = split(dataset, validation, recipe, stored.get("set"))
    _check_visual_prompts(dataset, recipe)
    if patience and validation is None:
        raise OptionError("Stopping early needs scores: give --holdout or --validation.")

    from la_jax.loading import Origin
    from la_jax.ops.devices import describe
    from la_jax.runtime.edited import edits_of
    from la_jax.training.base import Given
    from la_jax.training.loop import Trainer
    from la_jax.training.sharding import Placement
    from la_jax.training.step import TrainingState

    how: dict[str, Any] = {"precision": precision, "vision_precision": vision_precision}
    how |= {"device": device, "max_patches": max_patches, "max_side": max_side}
    given = Given.of(model, Origin("", mmproj, revision, base), how, loss, optimizer)
    team = Team()
    folder = TrainingFolder(output, team)
    with team.in_contact(), contextlib.ExitStack() as lock:
        digests = _image_digests(data) if team.is_first else []
        joined = team.by_first(lambda: hashlib.sha256("".join(digests).encode()).hexdigest())
        identity = _identity(data, recipe) | {"images_digest": joined}
        team.by_first(lock.enter_context, folder.locked())
        team.by_first(folder.check, identity)
        with team.together():
            start, config, devices = given.open()
            placement = Placement.of(team, devices, shard)
        keep_compiled_programs()
        recipe = recipe.for_base(config)
        size = recipe.classes_per_query or config.classes_per_query
        config = replace(placement.with_backends(config), classes_per_query=size)
        identity = _identity(data, recipe) | identity
        identity |= {"max_patches": config.vision.max_patches, "max_side": config.vision.max_side}
        identity |= _as_stored(given.own.digests(start, recipe), stored)
        record = team.by_first(given.describe, start, folder.path)
        identity["model"] = record["digest"]
        step = team.by_first(folder.check, identity)
        if team.is_first and identity["mends_digest"] and stored.get("mends_digest") == UNRECORDED:
            log.warning(
                "An earlier release trained %s without applying the rotation of some boxes or "
                "images, as the next steps do: to start afresh, choose another --output.",
                folder.path,
            )
        if len(set(team.gather(f"{dataset.digest} {recipe} {shard} {config}"))) > 1:
            raise OptionError("The processes have different settings: give all the same command.")
        with team.together():
            state = TrainingState(start, config, recipe, placement, folder, step, given.own)
        log.info("Back end: %s", describe(config, placement.devices))
        weights = sum(array.size for array in state.trainable.values())
        log.info("Training %s weights on %s samples.", f"{weights:,}", f"{len(dataset):,}")
        if shard:
            _tell_of_shards(placement.shards, len(placement.devices))
        edits = edits_of(given.own.definition(config), start)
        if given.origin is None and not step:  # the marker first, to make the folder the run's
            team.by_first(folder.begin, identity, record, False, edits)
        record = team.by_first(given.keep, start, folder.path, record)
        team.by_first(folder.begin, identity, record, tensorboard, edits)
        team.by_first(folder.record_split, [*validation.by_image] if validation else [], digests)
        loader = Loader(dataset, files, config, start.tokenizer, recipe, team)
        trainer = Trainer(state, loader, folder, validation, **counts, progress=progress)
        trainer.run()
        if team.by_first(finetuned.better_step, folder.path) is not None:
            del trainer, state  # to make room
            return given.load(output)
        locator = trainer.locator(given.how["device"])
        if state.step:
            locator.files = finetuned.files_of(folder.path, given.stored(start, folder.path))
            locator.origin = Origin(folder.path)
        return locator


def _identity(data: Split, recipe: Recipe) -> dict[str, Any]:
    """Without what is left to the base."""
    identity = {"set": data.digest, **asdict(recipe)}
    identity = {k: v for k, v in identity.items() if v is not None or k not in BY_BASE}
    identity["orientation"] = data.training.options.get("orientation")
    identity["mends_digest"] = data.training._mends_digest
    return json.loads(json.dumps(identity, default=lambda number: number.item()))


def _as_stored(digests: Mapping[str, str | None], stored: Mapping[str, Any]) -> dict[str, Any]:
    """After an upgrade the same code has another digest, so the stored one stands."""

    def chosen(now: str | None, then: Any) -> Any:
        is_upgrade = now and then and now.partition(":")[0] != str(then).partition(":")[0]
        return then if is_upgrade and then != UNRECORDED else now

    return {name: chosen(now, stored.get(name)) for name, now in digests.items()}


def _check_installed(tensorboard: bool) -> None:
    if not (find_spec("optax") and find_spec("orbax")):
        raise TrainingError(
            f"Fine-tuning needs optax and orbax-checkpoint: {install_extra('train')}."
        )
    if tensorboard and not find_spec("tensorboardX"):
        raise TrainingError(f"Events need tensorboardX: {install_extra('tensorboard')}.")


def _tell_of_shards(shards: int, devices: int) -> None:
    if shards == devices > 1:
        log.info("Each device holds 1/%d of the weights and of the optimizer's state.", shards)
    else:
        log.warning(
            "Each device holds %s of the state: --shard works best with 2, 4, 8 or more devices, "
            "in powers of two, and this run has %d.",
            f"1/{shards}" if shards > 1 else "all",
            devices,
        )


def _check_visual_prompts(dataset: Dataset, recipe: Recipe) -> None:
    wanted = [sample for sample in dataset.samples if visual_share(sample, recipe)]
    unbounded = (2**31, 2**31)  # the size of a sample that gives none
    if wanted and not any(showable(dataset, s, s.size or unbounded) for s in wanted):
        raise DatasetError(
            f"Nothing in {dataset.path} can become a visual prompt: give boxes of classes, or "
            f'conversations that ask "{category_set("CLASS")}"'
        )


def _image_digests(data: Split) -> list[str]:
    digests = []
    for name in data.training.with_further_images().by_image:
        with contextlib.suppress(OSError):  # the loader reports an unreadable image
            digests.append(file_digest(data.files[name]))
    return digests
