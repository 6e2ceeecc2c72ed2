import itertools
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageColor

from la_jax import drawing
from la_jax.drawing import PALETTE, Mark, annotate

WHITE = (255, 255, 255)


def mark(place, label="cat"):
    return Mark(np.array(place, float), label, 0.9)


def blank(width=400, height=300):
    return Image.new("RGB", (width, height), WHITE)


def painted(image, colour):
    return (np.asarray(image) == ImageColor.getrgb(colour)).all(axis=2)


@pytest.fixture
def tags(monkeypatch):
    """The place and the text of each tag that gets drawn."""
    written, write = [], drawing._Canvas._write

    def record(canvas, spot, text, colour):
        written.append((spot, "".join(run for run, _ in text)))
        write(canvas, spot, text, colour)

    monkeypatch.setattr(drawing._Canvas, "_write", record)
    return written


def test_marks_lie_on_their_pixels_in_their_classes_colours():
    original = blank()
    image = annotate(original, [mark([50, 60, 150, 200], "b"), mark([300, 250], "a")], ["a", "b"])
    box = painted(image, PALETTE[1])
    assert box[130].nonzero()[0][[0, -1]].tolist() == [50, 149]
    assert box[:, 140].nonzero()[0][[0, -1]].tolist() == [60, 199]
    assert painted(image, PALETTE[0])[250, 300]
    assert image.getpixel((100, 130)) == WHITE
    assert original.tobytes() == blank().tobytes()


def test_tags_grow_with_the_image(tags):
    for side in 500, 2000:
        annotate(blank(side, side), [mark([100, 100, 400, 400])])
    small, large = (bottom - top for (_, top, _, bottom), _ in tags)
    assert small >= 15
    assert large == pytest.approx(4 * small, rel=0.1)


def test_tags_stay_inside_and_apart(tags):
    corners = [[0, 0, 400, 300], [0, 0, 250, 290], [395, 0, 400, 5], [400, 300], [0, 300, 0, 300]]
    annotate(blank(), [mark(place, "remote\ncontrol") for place in corners])
    assert [text for _, text in tags] == ["remote control 0.90"] * len(corners)
    covered = np.zeros((300, 400), int)
    for (left, top, right, bottom), _ in tags:
        assert 0 <= left < right <= 400 and 0 <= top < bottom <= 300
        covered[top:bottom, left:right] += 1
    assert covered.max() == 1


def test_a_long_label_is_shortened(tags):
    annotate(blank(120, 90), [mark([10, 30, 100, 80], "word " * 1000)])
    assert tags[0][1].endswith("… 0.90")


def test_a_crowd_gets_a_legend(tags):
    grid = itertools.product(range(0, 400, 40), range(0, 300, 60))
    annotate(blank(), [mark([x, y, x + 30, y + 30], "cup" if y else "jar") for x, y in grid])
    assert [text for _, text in tags] == ["cup × 40", "jar × 10"]


@pytest.mark.parametrize("size", [(1, 1), (5, 300), (300, 5)])
def test_tiny_images_still_show_the_box(size):
    assert painted(annotate(blank(*size), [mark([0, 0, *size])]), PALETTE[0])[0, 0]


@pytest.mark.parametrize("pair", ["猫犬", "개말", "жф", "شع"])
def test_other_scripts_get_glyphs_and_not_empty_squares(pair):
    query = ["fc-list", f":charset={ord(pair[0]):x} {ord(pair[1]):x}"]
    if not shutil.which("fc-list") or not subprocess.run(query, capture_output=True).stdout:
        pytest.skip(f"no system font has {pair}")
    first, second = (annotate(blank(), [mark([50, 60, 150, 200], f"a {c}")]) for c in pair)
    assert first.tobytes() != second.tobytes()


def test_labels_are_drawn_without_any_system_font(monkeypatch):
    monkeypatch.setattr(drawing, "_face_for", lambda character: None)
    first, second = (
        annotate(blank(), [mark([50, 60, 150, 200], label)]) for label in ("a猫", "b猫")
    )
    assert first.tobytes() != second.tobytes()
