"""The real command in a process of its own, ended by signals at seeded moments."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.support import IS_SLOW, ROOT, lengthy, read_jsonl

IMAGES = 300 if IS_SLOW else 60

# Says which images reach the model, which no output can tell.
COUNTING = """
import os, runpy, signal
from la_jax.locator import Locator

def ask_groups(self, groups, *more, ask=Locator.ask_groups, **options):
    def told():
        for tag, items in groups:
            for item in items:
                os.write(1, f"{item[0].path}\\n".encode())
            yield tag, items
    return ask(self, told(), *more, **options)

signal.signal(signal.SIGINT, signal.default_int_handler)
Locator.ask_groups = ask_groups
runpy.run_module("la_jax.detect", run_name="__main__")
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("photos"), random.Random(0)
    for number in range(IMAGES):
        image, x, y = Image.new("RGB", (112, 112), "#eee"), *chance.sample(range(5, 65), 2)
        ImageDraw.Draw(image).rectangle((x, y, x + 40, y + 40), "#d22")
        image.save(folder / f"{number:03}.png")
    return folder


def start(photos, out, *more):
    flags = ["--model", "demo", "--input", photos, "--classes", "red square", "--quiet", *more]
    flags += ["--output", out / "out.jsonl", "--coco", out / "labels.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # gRPC would send even a loopback connection to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-c", COUNTING, *flags]
    return subprocess.Popen(command, cwd=ROOT, text=True, env=env, **pipes)


def results(out):
    lines = [line | {"timings": None} for line in read_jsonl(out / "out.jsonl")]
    return lines, (out / "labels.json").read_text()


@lengthy
def test_a_killed_run_ends_as_an_unbroken_one(photos, tmp_path):
    chance, out, finished = random.Random(1), tmp_path / "broken", {}
    endings = [[signal.SIGKILL], [signal.SIGTERM], [signal.SIGINT], [signal.SIGINT] * 5]
    endings *= 1 + IS_SLOW
    for signals in endings:
        with start(photos, out) as process:
            count = chance.randint(3, IMAGES // (len(endings) + 2))
            asked = [process.stdout.readline().strip() for _ in range(count)]
            for number in signals:
                time.sleep(chance.uniform(0, 0.01))
                process.send_signal(number)
            rest, err = process.communicate(timeout=60)
        assert process.returncode == (-9 if signals == [signal.SIGKILL] else 128 + signals[0])
        assert "Traceback" not in err and not finished.keys() & {*asked, *rest.split()}

        whole = (out / "out.jsonl").read_text().split("\n")[:-1]
        now = {json.loads(line)["image"]["path"]: line for line in whole}
        assert finished.items() <= now.items() and now.keys() >= set(asked[:-1])
        finished, coco = now, json.loads((out / "labels.json").read_text())
        assert not coco["info"]["complete"]
        assert signals == [signal.SIGKILL] or len(coco["images"]) == len(finished)

    asked = {}
    for folder in out, tmp_path / "unbroken":
        with start(photos, folder) as process:
            asked[folder.name] = process.communicate(timeout=600)[0].split()
        assert process.returncode == 0
    assert not finished.keys() & set(asked["broken"]) and len(asked["unbroken"]) == IMAGES
    assert results(out) == results(tmp_path / "unbroken")
    assert sum(len(line["detections"]) for line in results(out)[0]) >= 0.9 * IMAGES
    assert not [*out.glob("*.bak*"), *out.glob(".partial-*")]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
@pytest.mark.parametrize("library", ["numpy", "jaxlib", "tokenizers"])
@pytest.mark.parametrize("words", [["la_jax.detect"], ["la_jax", "detect"]])
@lengthy
def test_ctrl_c_during_an_import_is_one_line(photos, words, library, request):
    # A child would inherit it if Ctrl-C were ignored, as it is in a background job.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    flags = ["--model", "demo", "--input", photos, "--classes", "red square"]
    with subprocess.Popen(
        [sys.executable, "-m", *words, *flags],
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while library not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=60)[1]
    assert (process.returncode, err.splitlines()[-1]) == (130, "Interrupted.")
    assert "Traceback" not in err


@lengthy
def test_two_processes_give_the_files_of_one(photos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        team = "--num-processes=2", f"--coordinator=127.0.0.1:{free.getsockname()[1]}"
    started = [start(photos, tmp_path / "two", *team, f"--process-id={n}") for n in range(2)]
    shares = [process.communicate(timeout=600)[0].split() for process in started]
    assert [process.returncode for process in started] == [0, 0]
    assert [len(share) for share in shares] == [IMAGES // 2] * 2 and not set(shares[0]) & set(
        shares[1]
    )
    with start(photos, tmp_path / "one") as process:
        process.communicate(timeout=600)
    assert results(tmp_path / "two") == results(tmp_path / "one")
    assert not list(tmp_path.glob("two/.*part*"))
