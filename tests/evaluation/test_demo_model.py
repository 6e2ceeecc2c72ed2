"""The whole command on the demo model: its score, every layout, real kills and real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict

import jax
import pytest

from la_jax import Locator, demo, prompts
from la_jax.checkpoints import open_checkpoint
from la_jax.conversion import convert
from la_jax.errors import OutputError
from la_jax.evaluation import evaluate, read_dataset
from tests.evaluation.helpers import SCENES, command, write_json, write_jsonl
from tests.support import ROOT, lengthy, read_jsonl, slow

FLAGS = ["--model", "demo", "--precision", "exact", "--annotations", "demo", "--batch-size", "1"]
IMAGES = 8

# The command, but killed by the system half-way through writing its Nth line.
DYING = """
import contextlib, os, signal, sys
from la_jax.evaluate import main
from la_jax.evaluation.folder import EvaluationFolder

real, left = EvaluationFolder.journal, int(sys.argv.pop(1))

@contextlib.contextmanager
def journal(folder, process):
    def append(line):
        global left
        left -= 1
        write(line if left else line[: len(line) // 2])
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)

    with real(folder, process) as write:
        yield append

EvaluationFolder.journal = journal
sys.exit(main())
"""


@pytest.fixture
def start():
    started = []

    def start(output, *flags, dies_at=0, environ=()):
        entry = ["-c", DYING, str(dies_at)] if dies_at else ["-m", "la_jax.evaluate"]
        arguments = [sys.executable, *entry, *FLAGS, f"--limit={IMAGES}", *flags]
        # gRPC would send even a loopback connection to a proxy.
        env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | dict(environ)
        started.append(subprocess.Popen([*arguments, "--output", output], cwd=ROOT, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def without_speed(metrics):
    return {name: part for name, part in metrics.items() if name != "speed"}


def saved(folder):
    results = json.loads((folder / "results.json").read_text())
    return without_speed(json.loads((folder / "metrics.json").read_text())), results


@pytest.fixture(scope="module")
def resume(exact_locator):
    def resume(folder):
        evaluate(exact_locator, read_dataset("demo"), folder, limit=IMAGES, batch_size=1)
        return saved(folder)

    return resume


@pytest.fixture(scope="module")
def unbroken(resume, tmp_path_factory):
    return resume(tmp_path_factory.mktemp("unbroken"))


def coordinator():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"


@lengthy
def test_the_demo_model_finds_the_shapes(tmp_path):
    metrics = command(tmp_path, *FLAGS)
    assert metrics["coco"]["AP50"] > 0.95
    assert metrics["counts"]["pictures"] == len(read_jsonl(tmp_path / "predictions.jsonl")) == 30
    assert metrics["speed"]["boxes_per_second"] > metrics["speed"]["pictures_per_second"] > 0


@lengthy
def test_killed_twice_in_mid_line_and_resumed(start, resume, unbroken, tmp_path):
    for dies_at, whole_lines in (3, 2), (4, 5):
        assert start(tmp_path, dies_at=dies_at).wait(300) == -signal.SIGKILL
        written = (tmp_path / "predictions.jsonl").read_text()
        assert written.count("\n") == whole_lines and not written.endswith("\n")
    assert resume(tmp_path) == unbroken


@slow
def test_two_processes_as_slurm_starts_them(start, unbroken, tmp_path):
    # From Orbax, whose own reader would wait for every process.
    convert(open_checkpoint("demo"), tmp_path / "demo.orbax")
    flags = coordinator(), f"--model={tmp_path / 'demo.orbax'}"
    processes = [
        start(tmp_path, *flags, environ={"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"})
        for rank in "01"
    ]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert saved(tmp_path) == unbroken


@slow
def test_one_of_two_killed_and_resumed_alone(start, resume, unbroken, tmp_path):
    flags = coordinator(), "--num-processes=2"
    first = start(tmp_path, *flags, "--process-id=0")
    assert start(tmp_path, *flags, "--process-id=1", dies_at=2).wait(300) == -signal.SIGKILL
    part = tmp_path / "predictions.part0.jsonl"
    while first.poll() is None and not (part.exists() and "\n" in part.read_text()):
        time.sleep(0.1)
    first.kill()  # JAX would end it too, but only after missing the other for 100 seconds
    first.wait()
    assert not (tmp_path / "metrics.json").exists()
    assert resume(tmp_path) == unbroken


@lengthy
def test_the_papers_sampling_does_not_depend_on_where_a_run_resumes(exact_locator, tmp_path):
    def answers(folder, limit):
        options = {"protocol": "paper", "temperature": 1.5, "max_new_tokens": 40, "batch_size": 1}
        run = evaluate(exact_locator, read_dataset("demo"), folder, limit=limit, **options)
        return [outcome.answers for outcome in run.outcomes]

    answers(tmp_path, 2)
    assert answers(tmp_path, 4) == answers(None, 4)


def test_parameters_in_memory_are_told_apart(exact_locator, tmp_path):
    def resume(params):
        locator = Locator(exact_locator.config, params, exact_locator.tokenizer)
        return evaluate(locator, read_dataset("demo"), tmp_path, limit=1, batch_size=1)

    params = jax.tree.map(lambda leaf: leaf, exact_locator.params)
    assert resume(exact_locator.params).outcomes == resume(params).outcomes
    params["projector"]["norm"]["bias"] += 1
    with pytest.raises(OutputError, match="another model"):
        resume(params)


def scenes():
    """The first images, each with its boxes by phrase, as xywh."""
    names = {category["id"]: category["name"] for category in SCENES["categories"]}
    for image in SCENES["images"][:IMAGES]:
        truth = defaultdict(list)
        for annotation in SCENES["annotations"]:
            if annotation["image_id"] == image["id"]:
                truth[names[annotation["category_id"]]].append(annotation["bbox"])
        yield image, truth


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


def iou(a, b):
    both = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return both / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both)


def mdetr(entries):
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "object"}]}
    for number, (image, name, caption, truth) in enumerate(entries):
        sizes = {side: str(image[side]) for side in ("width", "height")}
        entry = {"id": number, "caption": caption, "dataset_name": name}
        content["images"].append(image | sizes | entry)
        for phrase, boxes in truth.items():
            span = [caption.index(phrase), caption.index(phrase) + len(phrase)]
            shared = {"image_id": number, "category_id": 1, "tokens_positive": [span]}
            content["annotations"] += [shared | {"bbox": box} for box in boxes]
    return content


def run_layout(locator, path):
    return evaluate(locator, read_dataset(path, "demo"), path.parent / "run", batch_size=1).metrics


@lengthy
def test_refcoco(exact_locator, tmp_path):
    lone = [(image, p, b) for image, truth in scenes() for p, b in truth.items() if len(b) == 1]
    content = mdetr((image, "refcoco", p, {p.split()[1]: boxes}) for image, p, boxes in lone)
    metrics = run_layout(exact_locator, write_json(tmp_path / "refcoco.json", content))
    fits = []
    for image, phrase, (box,) in lone:
        result = exact_locator.ask(demo.SCENES / image["file_name"], prompts.ground_one(phrase))
        found = result.xyxy[result.confidence.argmax()] if len(result.xyxy) else [0, 0, 0, 0]
        fits.append(iou(found, corners(box)))
    assert 0 < sum(fits) < len(fits) and metrics["counts"]["pictures"] < len(lone)
    accuracy = sum(fit >= 0.5 for fit in fits) / len(fits)
    expected = {"accuracy@0.5": accuracy, "mean_iou": sum(fits) / len(fits)}
    assert metrics["referring"] == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["flickr", "odvg"])
@lengthy
def test_phrases(layout, exact_locator, tmp_path):
    # The model finds nearly all as drawn, so move some annotations until matches start to fail.
    shifted = [
        (image, {p: [[x + 1.3 * n, y, w, h] for x, y, w, h in boxes] for p, boxes in truth.items()})
        for n, (image, truth) in enumerate(scenes())
    ]
    if layout == "flickr":
        entries = ((image, "flickr", f"A {' by a '.join(t)} .", t) for image, t in shifted)
        path = write_json(tmp_path / "flickr.json", mdetr(entries))
    else:
        records = [
            {"filename": image["file_name"], "grounding": {"regions": regions}}
            for image, t in shifted
            for regions in [[{"phrase": p, "bbox": list(map(corners, t[p]))} for p in t]]
        ]
        path = write_jsonl(tmp_path / "odvg.jsonl", records)
    metrics = run_layout(exact_locator, path)

    # No two shapes overlap, so no box can match two objects.
    hits, objects, boxes, recalls = defaultdict(int), 0, 0, []
    for image, truth in shifted:
        result = exact_locator.detect(demo.SCENES / image["file_name"], list(truth))
        found = list(zip(result.labels, result.xyxy, strict=True))
        best = [
            max((iou(xyxy, corners(box)) for label, xyxy in found if label == phrase), default=0)
            for phrase in truth
            for box in truth[phrase]
        ]
        objects, boxes = objects + len(best), boxes + len(found)
        recalls.append(sum(fit >= 0.5 for fit in best) / len(best))
        for percent in range(50, 100, 5):
            hits[percent] += sum(fit >= percent / 100 for fit in best)
    assert 0 < hits[95] < hits[50]
    assert metrics["strict"]["precision@0.5"] == pytest.approx(hits[50] / boxes)
    assert metrics["strict"]["recall@mean"] == pytest.approx(sum(hits.values()) / 10 / objects)
    assert metrics["paper"]["recall@0.5"] == pytest.approx(sum(recalls) / len(recalls))
