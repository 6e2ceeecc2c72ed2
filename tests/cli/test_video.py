import json
from pathlib import Path

import av
import numpy as np
import pytest

from la_jax import read_frames
from tests.cli.scripted import interrupt, lines

ASK = "--input", "clip.mp4", "--classes", "cat"

pytestmark = pytest.mark.usefixtures("locator")


def write_clip(path, frames=10, rotation=0, codec="h264"):
    """Five frames a second, each brighter than the last, with a red top left corner."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 5, width=96, height=64)
        stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.full((64, 96, 3), 20 * number, np.uint8)
            pixels[:16, :16] = 255, 0, 0
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def test_each_nth_frame_has_a_line_with_its_number_and_time(command, locator):
    write_clip("clip.mp4")
    records = command(*ASK, "--every", "3", "--coco", "c").records
    assert [(r["frame"], r["time"]) for r in records] == [(0, 0), (3, 0.6), (6, 1.2), (9, 1.8)]
    greys = [frame.image.getpixel((50, 50))[1] for frame, _ in locator.items]
    assert greys == pytest.approx([0, 60, 120, 180], abs=4)
    assert len({image["file_name"] for image in json.loads(Path("c").read_text())["images"]}) == 4


@pytest.mark.parametrize(
    "rotation, size, red",
    [
        (0, (96, 64), (4, 4)),
        (90, (64, 96), (4, 90)),
        (180, (96, 64), (90, 60)),
        (-90, (64, 96), (60, 4)),
    ],
)
def test_rotation_is_applied(rotation, size, red):
    write_clip("clip.mp4", 1, rotation)  # counter-clockwise
    (frame,) = read_frames("clip.mp4")
    assert frame.image.size == size and frame.image.getpixel(red)[0] > 200


@pytest.mark.parametrize("outputs", [[], ["--output", "o"]])
def test_a_video_resumes_and_is_drawn_whole(command, locator, outputs):
    write_clip("clip.mp4", rotation=90)
    words = *ASK, "--every", "2", "--annotated", "out.mp4", *outputs
    locator.before_item[2] = interrupt
    assert command(*words).status == 130 and not Path("out.mp4").exists()
    resumed = command(*words)
    assert [frame.number for frame, _ in locator.items] == [0, 2, 4, 6, 8]
    assert [r["frame"] for r in (lines("o") if outputs else resumed.records)] == [0, 2, 4, 6, 8]
    drawn = list(read_frames("out.mp4"))
    assert [frame.time for frame in drawn] == pytest.approx([0, 0.4, 0.8, 1.2, 1.6])
    assert drawn[0].image.size == (64, 96) and max(drawn[0].image.getpixel((6, 60))) > 80


def test_a_damaged_video_is_one_line(command):
    write_clip("clip.mp4")
    Path("clip.mp4").write_bytes(Path("clip.mp4").read_bytes()[:500])
    outcome = command(*ASK)
    assert outcome.status == 1 and outcome.err.count("\n") == 1 and "clip.mp4" in outcome.err


def test_videos_in_a_folder_are_named(command):
    write_clip("photos/clip.mp4")
    assert "1 videos" in command("--input", "photos", "--query", "a").err


@pytest.mark.parametrize("name, codec", [("a.avi", "mpeg4"), ("a.mkv", "mpeg4"), ("a.webm", "vp8")])
def test_a_video_that_ends_early_is_named(command, name, codec):
    write_clip(name, 13, codec=codec)
    words = "--input", name, "--query", "a", "--allow-truncated"
    assert "warning" not in command(*words).err
    with av.open(name) as container:
        end = [packet.pos for packet in container.demux()][6]
    Path(name).write_bytes(Path(name).read_bytes()[: end + 12])
    outcome = command(*words)
    assert outcome.status == 0 and "of its 2.6 seconds" in outcome.err


def test_several_annotated_videos_resume(command, locator):
    write_clip("a.mp4"), write_clip("b.mp4")
    for count in 20, 0:
        command("--input", "a.mp4", "b.mp4", "--query", "a", "--annotated", "drawn")
        assert len(locator.asked()) == count
