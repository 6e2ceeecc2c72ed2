"""Requests are taken as they come: from any thread, with any options, until they are cancelled."""

import queue
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import jax
import numpy as np
import pytest

from la_jax import MODES, LaJaxError, Options, prompts
from la_jax.decoding.sampling import Sampling, filtered
from la_jax.errors import ImageError
from la_jax.runtime.requests import Requests
from la_jax.runtime.scheduler import Scheduler
from tests.edits.helpers import scaling
from tests.support import ROOT, SCENES, lengthy, slow

QUERY = prompts.detect(["red square", "green circle", "blue triangle"])
ENDLESS = {"mode": "slow", "max_new_tokens": 30_000}
SAMPLINGS = [
    {},
    {"temperature": 2.0, "top_k": 20, "seed": 1},
    {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 2},
]
WAIT = 300  # seconds, which only a failing test takes


def request(locator, **options):
    return Requests(locator._current_engine(), options).make("demo", "go on")


@pytest.mark.parametrize("modes", [["hybrid", "slow"], pytest.param([*MODES], marks=lengthy)])
def test_mixed_requests_from_several_threads_give_the_tokens_of_ask(exact_locator, modes):
    settings = [{"mode": m, "max_new_tokens": 40, **s} for m in modes for s in SAMPLINGS]
    cases = [(SCENES / f"{15 + n}.png", each) for n, each in enumerate(settings)]
    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda c: exact_locator.submit(c[0], QUERY, **c[1]), cases))
    together = [future.result(WAIT).token_ids for future in futures]
    assert together == [exact_locator.ask(at, QUERY, **each).token_ids for at, each in cases]


def test_a_request_joins_a_running_batch_and_a_cancelled_one_frees_its_place(random_locator):
    scheduler = Scheduler(jax.devices()[:1], batch_size=2)
    first = scheduler.submit(request(random_locator, **ENDLESS), on_boxes=print)
    scheduler.step()
    sampled = {"mode": "slow", "max_new_tokens": 9, "temperature": 1.0}
    second = scheduler.submit(request(random_locator, **sampled))
    third = scheduler.submit(request(random_locator, mode="slow", max_new_tokens=20))
    scheduler.step()
    assert [each.running() for each in (first, second, third)] == [True, True, False]
    assert first.cancel() and not wait([first], 0).not_done
    scheduler.step()
    assert third.running() or third.done()
    while not scheduler.is_idle:
        scheduler.step()
    assert second.result().token_ids == random_locator.ask("demo", "go on", **sampled).token_ids
    assert len(third.result().token_ids) == 20


def test_a_future_can_be_cancelled_while_it_runs(random_locator):
    endless = random_locator.submit("demo", "go on", **ENDLESS)
    short = random_locator.submit("demo", "go on", mode="slow", max_new_tokens=3)
    assert len(short.result(WAIT).token_ids) == 3
    assert endless.running() and endless.cancel()
    with pytest.raises(CancelledError):
        endless.result()


def test_a_failing_request_harms_no_other(exact_locator):
    def broken(x, at):
        raise KeyError("the hook's own")

    futures = [
        exact_locator.submit("missing.png", QUERY),
        exact_locator.submit(np.zeros(3), QUERY),
        exact_locator.with_hooks({"projector": broken}).submit("demo", QUERY),
        exact_locator.submit("demo", QUERY),
    ]
    errors = [type(future.exception(WAIT)) for future in futures]
    assert errors == [ImageError, ImageError, KeyError, type(None)]
    with pytest.raises(LaJaxError, match="mode"):
        exact_locator.submit("demo", QUERY, mode="none")


def test_a_request_keeps_the_image_that_it_was_given(exact_locator):
    pixels = np.array(exact_locator.ask("demo", QUERY).image)
    future = exact_locator.submit(pixels, QUERY, tile=(280, 224))
    pixels[:] = 0
    assert future.result(WAIT).labels == ["red square", "green circle"]


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
def test_a_stream_grows_box_by_box_to_the_result_of_ask(exact_locator, mode):
    *growing, last = exact_locator.stream(SCENES / "27.png", QUERY, mode=mode)
    whole = exact_locator.ask(SCENES / "27.png", QUERY, mode=mode)
    assert (last.token_ids, last.stop_reason) == (whole.token_ids, "end") and len(whole) > 2
    assert [len(each) for each in growing] == list(range(1, len(whole) + 1))
    for each in growing:
        assert each.stop_reason == "running" and whole.answer.startswith(each.answer)
        np.testing.assert_array_equal(each.confidence, whole.confidence[: len(each)])


def test_ask_many_answers_each_item_of_a_queue_as_it_arrives(exact_locator):
    items = queue.Queue()
    answers = exact_locator.ask_many(iter(items.get, None))
    rescue = threading.Timer(WAIT, items.put, [None])
    rescue.start()
    for name in "01.png", "02.png":
        items.put((SCENES / name, QUERY))
        assert next(answers).path.endswith(name) and rescue.is_alive()
    rescue.cancel()
    items.put(None)
    assert list(answers) == []


def test_a_file_that_is_written_anew_is_read_anew(exact_locator, tmp_path):
    items, path = queue.Queue(), tmp_path / "latest.png"
    answers, sizes = exact_locator.ask_many(iter(items.get, None)), set()
    for name in "01.png", "02.png":
        path.write_bytes((SCENES / name).read_bytes())
        items.put((path, QUERY))
        sizes.add(next(answers).size)
    items.put(None)
    assert len(sizes) == 2


def test_questions_about_one_image_share_each_tile(exact_locator, monkeypatch):
    encoded, engine = [], type(exact_locator._current_engine())
    encode = engine.encode
    monkeypatch.setattr(engine, "encode", lambda *each: encoded.append(1) or encode(*each))
    exact_locator.detect("demo", QUERY.classes, classes_per_query=1, tile=(200, 224))
    assert len(encoded) == 3  # two tiles and the whole


def test_a_batch_runs_a_filter_only_if_one_of_its_answers_needs_it():
    sampling = jax.tree.map(lambda value: np.full(3, value), Sampling.of(Options()))
    inputs = np.zeros((3, 1, 9), np.float32), np.zeros((3, 4), np.int32), np.ones((3, 1), np.int32)
    lowered = jax.jit(jax.vmap(filtered)).lower(*inputs, sampling)
    assert lowered.as_text().count("stablehlo.case") == 4


@slow
def test_python_ends_quietly_while_requests_run():
    script = """
import la_jax
locator = la_jax.Locator.load("demo")
futures = [locator.submit("demo", "Find it.", mode="slow") for _ in range(5000)]
futures[0].result()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_two_questions_about_a_bad_image_both_fail(exact_locator):
    answers = exact_locator.ask_many([("missing.png", QUERY)] * 3)
    assert [type(each) for each in answers] == [ImageError] * 3


def test_a_batch_goes_on_after_all_its_answers_were_cancelled(random_locator):
    scheduler = Scheduler(jax.devices()[:1], batch_size=2)
    endless = [scheduler.submit(request(random_locator, **ENDLESS)) for _ in range(2)]
    scheduler.step()
    assert all(handle.cancel() for handle in endless)
    later = [
        scheduler.submit(request(random_locator, mode="slow", max_new_tokens=n)) for n in (3, 4)
    ]
    while not scheduler.is_idle:
        scheduler.step()
    assert [len(handle.result().token_ids) for handle in later] == [3, 4]


def test_a_file_that_changes_while_it_waits_is_not_taken_for_the_one_that_was_meant(
    exact_locator, tmp_path
):
    path, scheduler = tmp_path / "latest.png", Scheduler(jax.devices()[:1])
    path.write_bytes((SCENES / "01.png").read_bytes())
    handle = scheduler.submit(Requests(exact_locator._current_engine(), {}).make(path, QUERY))
    path.write_bytes((SCENES / "02.png").read_bytes())
    scheduler.step()
    assert "has changed since" in str(handle.exception(0))


def test_no_answer_is_lost_if_memory_runs_out_while_a_batch_grows(random_locator, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    scheduler, each = (
        Scheduler(jax.devices()[:1]),
        request(random_locator, mode="slow", max_new_tokens=9),
    )
    handles = [scheduler.submit(each, on_boxes=print) for _ in range(2)]
    scheduler.step()
    handles.append(scheduler.submit(each))
    monkeypatch.setattr("la_jax.runtime.programs.repeated", out_of_memory)
    while not scheduler.is_idle:
        scheduler.step()
    assert [len(handle.result(0).token_ids) for handle in handles] == [9] * 3


def test_a_value_that_changes_during_a_trace_in_the_background_is_refused(exact_locator):
    factors, is_read, has_changed = [1], threading.Event(), threading.Event()

    def interceptor(call, args, kwargs, context):
        factor = factors[0]
        is_read.set()
        has_changed.wait(WAIT)
        return scaling(("projector",), factor)(call, args, kwargs, context)

    edited = exact_locator.with_interceptor(interceptor)
    future = edited.submit("demo", QUERY)
    is_read.wait(WAIT)
    factors[0] = 0
    has_changed.set()
    assert "has changed since" in str(future.exception(WAIT))
    assert not np.any(edited.encode("demo").image_tokens)
