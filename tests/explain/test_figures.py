import io
import json
import sys
from copy import copy

import numpy as np
import pytest
from PIL import Image

from la_jax import detect
from la_jax.errors import LaJaxError, OptionError, OutputError
from la_jax.explain import compare_layers, figures, plot_comparison
from tests.support import lengthy

pytest.importorskip("matplotlib")


def rendered(figure):
    figure.artists[0].set_visible(False)  # the colour bar, which has the colours of heat
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return np.asarray(Image.open(buffer).convert("RGB")).astype(int)


def centre(mask):
    down, across = np.nonzero(mask)
    return np.array([across.mean(), down.mean()])


@pytest.mark.parametrize("size", [(645, 477), (90, 500), (1280, 200)])
def test_heat_and_box_lie_on_the_right_pixels_at_any_shape(size):
    heat = np.zeros((5, 7))
    heat[1, 4] = 1
    left, top, right, bottom = cell = np.array([4 / 7, 1 / 5, 5 / 7, 2 / 5]) * np.tile(size, 2)
    image = Image.new("RGB", size)
    image.paste("#00ff00", tuple(cell.round().astype(int)))
    red, _, blue = rendered(figures.overlays(image, [figures.Panel("", heat, None)])).T
    unlit = rendered(figures.overlays(image, [figures.Panel("", 0 * heat, None)]))
    marked = rendered(figures.overlays(image, [figures.Panel("", 0 * heat, cell)]))
    thing = unlit[..., 1] > unlit[..., 2] + 20
    drawn, sides = np.ptp(np.nonzero(thing), axis=1) + 1, np.array([bottom - top, right - left])
    assert drawn == pytest.approx(sides * drawn.max() / sides.max(), abs=1.5)
    assert centre((red > blue + 100).T) == pytest.approx(centre(thing), abs=1.5)
    assert centre((marked != unlit).any(axis=-1)) == pytest.approx(centre(thing), abs=1.5)


def test_a_diffuse_map_is_not_stretched_to_full_colour():
    def opacity(heat):
        return np.asarray(figures.glow(heat, (64, 64)))[..., 3].max() / 255

    even = np.full((16, 16), 1 / 256)
    bump, peak = even.copy(), even.copy()
    bump[3, 4] *= 1.5
    peak[3, 4] = 0.2
    assert 0 == opacity(0 * even) < opacity(even) < opacity(bump) < 0.35 < 0.9 < opacity(peak)


def test_the_colour_bar_has_the_colours_of_the_maps(explanation):
    heat = np.zeros((1, 8))
    heat[0, :2] = 0.5  # four times an even share
    (bar,) = explanation.plot().artists
    ticks = {label.get_text(): label.get_position()[0] for label in bar.get_xticklabels()}
    on_bar = bar.images[0].get_array()[0, round(255 * ticks["4×"])].tolist()
    assert on_bar == pytest.approx(figures.glow(heat, (8, 1)).getpixel((0, 0)), abs=3)


def test_a_panel_gives_its_peak_and_the_images_share(explanation):
    (caption,) = explanation.plot(layer=1).axes[2].texts
    share, peak = explanation.box(2).shares(1)["picture"], explanation.heatmap(2, layer=1).max()
    assert caption.get_text().startswith(f"{share:.0%} of attention on image")
    assert f"peak {peak:.1%}, {28 * peak:.1f}× even" in caption.get_text()


def test_the_main_figure_shows_each_boxs_own_map(explanation):
    panels = explanation.plot(layer=2).axes
    assert [axes.get_title() for axes in panels] == explanation.result.labels
    for index, axes in enumerate(panels):
        drawn = axes.images[1].get_array()
        expected = figures.glow(explanation.heatmap(index, layer=2), drawn.shape[1::-1])
        assert np.array_equal(drawn, expected)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda e: e.box(0).plot(), "y2"),
        (lambda e: e.box(0).plot_heads(), "against an even share"),
        (lambda e: e.step(3).plot_distributions(), "no coordinate"),
        (lambda e: e.plot_steps(), "x2 is in doubt"),
        (lambda e: e.vision.plot((2, 3)), "rollout"),
        (lambda e: e.vision.plot_heads((2, 3)), "from patch (2, 3)"),
        (lambda e: e.vision.plot_distances(), "mean distance"),
        (lambda _: plot_comparison({"_a": compare_layers({"x": [1]}, {"x": [1]})}), "_a"),
    ],
)
def test_each_figure_renders_with_its_words(explanation, draw, words):
    figure = draw(explanation)
    assert Image.open(io.BytesIO(figure._repr_png_())).width > 250
    assert any(
        words in text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text"))
    )


def test_points_and_empty_answers_have_figures(pointing, empty):
    assert pointing.plot().axes[0].lines[0].get_xydata().tolist() == pointing.result.points.tolist()
    assert "Nothing was found" in empty.plot().get_suptitle()


def test_a_crowd_is_cut_to_twelve_and_labels_stay_text(explanation):
    crowd = copy(explanation)
    crowd._items = [explanation._items[0]._replace(label="$\\broken{$\n<b>")] * 13
    figure = crowd.plot()
    assert (len(figure.axes), figure.get_suptitle()) == (12, "The first 12 of 13")
    assert figure.axes[0].get_title() == "$\\broken{$\\n<b>"
    assert figure.axes[0].title.get_window_extent().width > 0  # as mathematics, it would raise


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("a.HTML", b"<!doctype html>"),
        ("a.png", b"\x89PNG"),
        ("a.JPG", b"\xff\xd8"),
        ("a.pdf", b"%PDF"),
        ("a.svg", b"<?xml"),
    ],
)
@lengthy
def test_the_detect_command_writes_each_format(tmp_path, capsys, name, opening):
    words = ["--model", "demo", "--classes", "red square", "--attention", str(tmp_path / name)]
    assert detect.main(words) == 0
    assert len(json.loads(capsys.readouterr().out)["detections"]) == 1
    assert sorted([path.name for path in tmp_path.iterdir()]) == [".la-jax-written", name]
    assert (tmp_path / name).read_bytes().startswith(opening)


def test_saving_to_a_bad_place_is_refused(pointing, tmp_path):
    with pytest.raises(OptionError, match=r"\.svg"):
        pointing.save(tmp_path / "a.txt")
    (tmp_path / "file").touch()
    for name in "a.png", "a.html":
        with pytest.raises(OutputError):
            pointing.save(tmp_path / "file" / name)


def test_without_the_extra_arrays_work_and_views_name_it(explanation, monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    assert set(explanation._repr_mimebundle_()[0]) == {"text/plain", "image/png"}
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert ".[notebooks]" in explanation._repr_mimebundle_()[0]["text/plain"]
    with pytest.raises(LaJaxError, match=r"matplotlib.*\.\[notebooks\]"):
        explanation.plot()
    assert explanation.heatmap(0).shape == (4, 7)
