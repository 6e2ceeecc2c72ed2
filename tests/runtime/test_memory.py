"""Batches follow the device's memory, and running out of it loses no answer."""

import itertools
import weakref

import jax
import pytest
from PIL import Image

from benchmarks.golden import question
from la_jax.config import Config
from la_jax.errors import ImageError, LaJaxError
from la_jax.runtime import scheduler
from la_jax.runtime.batch import Batch, size_that_fits
from la_jax.runtime.engine import Engine
from tests.runtime.test_batches import HYBRID, golden, tokens
from tests.support import lengthy

SETTINGS, RUNS = HYBRID
XLA_SAYS = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."


def before(monkeypatch, owner, name, note):
    """Call `note` with the arguments of each call of a method."""
    method = getattr(owner, name)

    def noted(*arguments, **named):
        note(*arguments)
        return method(*arguments, **named)

    monkeypatch.setattr(owner, name, noted)


@pytest.fixture
def sizes(monkeypatch):
    """Each size that the batch has been given, in turn."""
    made, make_room = [], Batch.make_room

    def noted(batch, *arguments, **named):
        make_room(batch, *arguments, **named)
        made.extend([batch.size] if made[-1:] != [batch.size] else [])

    monkeypatch.setattr(Batch, "make_room", noted)
    return made


@pytest.mark.parametrize(
    ("owner", "name", "calls", "kind"),
    [
        (Engine, "encode", 3, jax.errors.JaxRuntimeError),
        (Batch, "add", 2, ValueError),
        (Batch, "advance", 1, jax.errors.JaxRuntimeError),
    ],
)
@lengthy
def test_a_batch_that_runs_out_goes_on_smaller(
    exact_locator, monkeypatch, caplog, tmp_path, sizes, owner, name, calls, kind
):
    count = itertools.count()

    def fail(*_):
        if next(count) >= calls and sizes[-1] > 1:
            raise kind(XLA_SAYS)

    before(monkeypatch, owner, name, fail)
    items = [(tmp_path / "gone.png", "a"), *map(question, RUNS)]
    missing, *results = exact_locator.ask_many(items, 4, **SETTINGS)
    assert isinstance(missing, ImageError) and tokens(results) == golden(RUNS)
    assert sizes == [4, 2, 1]
    assert "Out of memory with a batch of 4: going on with 2." in caplog.text


def test_a_question_that_runs_out_alone_fails_alone(exact_locator, monkeypatch):
    def encode(_, patches, *__):
        if patches.image.size == (31, 31):
            raise jax.errors.JaxRuntimeError(XLA_SAYS)

    before(monkeypatch, Engine, "encode", encode)
    items = [*map(question, RUNS[:4])]
    items.insert(1, (Image.new("RGB", (31, 31)), "a"))
    results = list(exact_locator.ask_many(items, 4, **SETTINGS))
    error = results.pop(1)
    assert isinstance(error, LaJaxError) and "--max-patches" in str(error)
    assert tokens(results) == golden(RUNS[:4])


def test_another_failure_is_not_retried(exact_locator, monkeypatch):
    before(monkeypatch, Batch, "advance", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(exact_locator.ask_many(map(question, RUNS), 4, **SETTINGS))


@pytest.mark.parametrize(("wanted", "is_alone"), [(None, True), (4, False)])
@lengthy
def test_a_long_prompt_gets_a_smaller_batch_unless_a_size_is_given(
    exact_locator, monkeypatch, wanted, is_alone
):
    fits, config = size_that_fits, exact_locator.config
    free = next(free for free in range(0, 2**30, 2**16) if fits(config, 256, free) == 4)
    monkeypatch.setattr(scheduler, "free_bytes", lambda _: free)
    runs = list(itertools.islice(itertools.cycle(RUNS), 20))
    items = [*map(question, runs)]
    items.insert(10, (items[0][0], "a " * 200))
    beside = []  # the long one
    before(monkeypatch, Batch, "advance", lambda b: b.state.slots > 256 and beside.append(b.size))
    results = list(exact_locator.ask_many(items, wanted, **SETTINGS))
    assert tokens(results[:10] + results[11:]) == golden(runs)
    assert (max(beside) < 4) == is_alone


def test_a_scene_goes_once_its_questions_have_started(exact_locator, monkeypatch):
    scenes, alive = weakref.WeakSet(), []
    before(monkeypatch, Engine, "prefill", lambda _, scene, *__: scenes.add(scene))
    before(monkeypatch, Batch, "advance", lambda _: alive.append(len(scenes)))
    list(exact_locator.ask_many(map(question, RUNS[:4]), 4, **SETTINGS))
    assert alive and max(alive) == 1  # the latest, for a question that may follow


@pytest.mark.parametrize(
    ("backend", "slots", "gigabytes", "size"),
    [
        ("reference", 8192, 7.0, 2),  # photographs on a T4
        ("reference", 512, 7.0, 16),
        ("cudnn", 8192, 23.8, 16),
        ("cudnn", 8192, 1.0, 0),
    ],
)
def test_the_real_models_batch(backend, slots, gigabytes, size):
    config = Config.locate_anything_3b().with_backend(backend)
    assert size_that_fits(config, slots, int(gigabytes * 1e9)) == size
