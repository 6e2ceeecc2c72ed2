"""The explorer in a real browser: wired as a notebook would wire it, and as a file."""

import io
import json
import logging
import re
from copy import copy

import numpy as np
import pytest
from PIL import Image

from benchmarks import seeded
from la_jax import Locator, prompts
from la_jax.errors import OptionError
from la_jax.explain import explorer, figures
from tests.support import ROOT, lengthy, slow

pytest.importorskip("anywidget")


MARKUP = "</script><script>window.ran=1</script><!--<img src=x onerror='window.ran=1'>{{ 1 }}"

# The part of a notebook's front end that anywidget promises: get, set, save_changes and on.
HOST = """async (state) => {
  const events = new EventTarget();
  const set = (key, value) => {
    state[key] = value;
    events.dispatchEvent(new Event(`change:${key}`));
  };
  const model = {
    get: (key) => state[key],
    set,
    on: (name, listener) => events.addEventListener(name, listener),
    async save_changes() {
      if (!window.kernelIsGone) set("view", JSON.parse(await window.kernel(state.choice)));
    },
  };
  const source = URL.createObjectURL(new Blob([state._esm], { type: "text/javascript" }));
  (await import(source)).default.render({ model, el: document.body });
}"""
OPACITIES = """(canvas) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return [canvas.width, [...data].filter((_, at) => at % 4 === 3)];
}"""


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 940, "height": 800}, offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def in_notebook(page):
    def show(explanation):
        widget = explanation.widget()

        def kernel(choice):
            widget.set_state({"choice": choice})
            return json.dumps(widget.view)

        state = json.loads(json.dumps(widget.get_state()))
        page.expose_function("kernel", kernel)
        page.add_style_tag(content=state["_css"])
        page.evaluate(HOST, state)
        return settled(page)

    return show


@pytest.fixture
def as_file(page, tmp_path):
    def show(explanation):
        explanation.save(tmp_path / "a.html")
        page.goto((tmp_path / "a.html").as_uri())
        return settled(page)

    return show


@pytest.fixture(params=["in_notebook", "as_file"])
def show(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def deep():
    """The real model's 36 layers of 16 heads and a grid of 16×16, answering with two tokens."""
    query = prompts.detect("cat")
    return seeded.narrow_locator().explain(seeded.image(), query, mode="slow", max_new_tokens=2)


def settled(page):
    page.wait_for_selector(".la-jax-explorer[aria-busy=false]")
    return page


def shows(page, heat):
    width, opacities = settled(page).eval_on_selector(".heat", OPACITIES)
    expected = figures.colours(figures.levels(heat))[..., 3]
    is_drawn = np.abs(np.reshape(opacities, (-1, width)) - expected).max() <= 3
    return is_drawn and figures.peak(heat) in page.inner_text(".reading")


def head(layer, number):
    return f'.overview [data-layer="{layer}"][data-head="{number}"]'


def shares_in_titles(page, selector):
    titles = settled(page).eval_on_selector_all(selector, "(all) => all.map((each) => each.title)")
    return np.array([float(re.search(r"([\d.]+)%", title)[1]) / 100 for title in titles if title])


@lengthy
def test_clicks_and_keys_change_the_map(show, explanation):
    page = show(explanation)
    assert shows(page, explanation.heatmap(0))
    before = page.locator(".stage").screenshot()
    page.locator(".box").nth(2).click()
    assert shows(page, explanation.heatmap(2)) and not shows(page, explanation.heatmap(0))
    assert page.locator(".stage").screenshot() != before
    assert page.inner_text(".title") == "blue triangle"

    page.focus(head("all", "all"))
    for _ in range(4):  # one more than there are layers
        page.keyboard.press("ArrowRight")
    assert shows(page, explanation.heatmap(2, layer=2))
    page.click(head("all", 3))
    assert shows(page, explanation.heatmap(2, head=3))
    page.click(head(2, 5))
    page.click(".rows >> text=y2")
    assert shows(page, explanation.heatmap(2, "y2", layer=2, head=5))
    assert page.inner_text(".bins").startswith("y2")
    page.locator(".token").nth(1).click()
    assert shows(page, explanation.token(1).heatmap(2, 5))
    share = shares_in_titles(page, head(2, 5))[0]
    assert share == pytest.approx(explanation.token(1).shares(2, 5)["picture"], abs=1e-3)
    assert f"{share:.1%} of the attention goes to the image" in page.inner_text(".reading")


def test_the_overview_gives_each_heads_share(in_notebook, explanation):
    page, box = in_notebook(explanation), explanation.box(0)
    for measure, expected in ("box", box.inside()), ("image", box.maps().sum(axis=(2, 3))):
        page.click(f".measures >> text={measure}")
        shown = shares_in_titles(page, ".overview button").reshape(9, 4).T
        assert shown[1:, 1:] == pytest.approx(expected, abs=1e-3)
        assert shown[1:, 0] == pytest.approx(expected.mean(axis=1), abs=2e-3)


@pytest.mark.parametrize("row", ["x1", "y2"])  # from a block, and from a single token
def test_each_token_shows_the_attention_that_it_gets(in_notebook, explanation, row):
    page, replay = in_notebook(explanation), explanation._replay
    page.click(f".rows >> text={row}")
    page.click(head(1, 2))
    (weights,) = explanation.box(0)[row].weights()[:, 1, 2]
    image, end = replay.image_slots, len(weights) - 5 * (row == "x1")
    prompt = [*weights[: image.start], weights[image].sum(), *weights[image.stop :]]
    prompt = prompt[: len(prompt) - len(weights) + replay.prompt_length]
    assert shares_in_titles(page, ".prompt .word") == pytest.approx(prompt, abs=1e-3)
    answer = [*weights[replay.prompt_length : end], weights[end:].sum()]
    assert shares_in_titles(page, ".token, .answer .word") == pytest.approx(answer, abs=1e-3)
    assert "<img>28 image tokens</img>Locate" in page.text_content(".prompt")


@slow
def test_all_576_heads_fit_a_laptop_and_can_be_clicked(show, deep):
    page = show(deep)
    assert page.locator(".overview button:not(.pooled)").count() == 576
    last = page.locator(head(35, 15)).bounding_box()
    assert min(last["width"], last["height"]) >= 9
    assert last["x"] + last["width"] <= 940 and last["y"] + last["height"] <= 400
    page.click(head(35, 15))
    assert shows(page, deep.token(-1).heatmap(35, 15))
    page.keyboard.press("ArrowUp")
    page.keyboard.press("ArrowLeft")
    assert shows(page, deep.token(-1).heatmap(34, 14))


def test_a_file_keeps_to_its_budget_and_says_what_it_leaves_out(
    as_file, explanation, monkeypatch, tmp_path
):
    monkeypatch.setattr(explorer, "_BYTES_OF_HEADS", 8000)
    monkeypatch.setattr(explorer, "_BYTES_OF_POOLED", 4000)
    page = as_file(explanation)
    subjects = json.loads(page.text_content("#saved"))["subjects"]
    assert 8000 < sum(map(len, subjects.values())) <= 12_000
    page.click(head(2, 5))
    assert shows(page, explanation.heatmap(0, layer=2, head=5))
    page.click(".rows >> text=x1")
    assert "these layers and heads" in settled(page).inner_text(".problem")
    assert not any(page.eval_on_selector(".heat", OPACITIES)[1])
    page.click(head("all", "all"))
    assert shows(page, explanation.heatmap(0, "x1")) and not page.is_visible(".problem")
    page.locator(".token").first.click()
    assert "leaves out these maps" in settled(page).inner_text(".problem")


def test_a_click_on_the_image_shows_the_vision_towers_view(in_notebook, explanation):
    page = in_notebook(explanation)
    stage, box = (page.locator(part).first.bounding_box() for part in (".stage", ".box"))
    zoom = stage["width"] / 196
    assert stage["height"] == pytest.approx(112 * zoom, abs=1)
    corner = [box["x"] - stage["x"], box["y"] - stage["y"]]
    assert corner == pytest.approx(explanation.result.xyxy[0, :2] * zoom, abs=1)

    page.click(head(2, 7))  # more layers and heads than the tower has
    page.click(".stage", position={"x": 20 * zoom, "y": 90 * zoom})
    assert shows(page, explanation.vision._rollout_of_others((6, 1)))
    page.click(head(1, 3))
    heat = explanation.vision.heatmap((6, 1), 1, 3)
    assert shows(page, heat)
    assert shares_in_titles(page, head(1, 3)) == pytest.approx([heat[5:8, :3].sum()], abs=1e-3)


def test_labels_and_tokens_stay_text(show, pointing):
    hostile = copy(pointing)
    hostile._items = [item._replace(label=MARKUP) for item in pointing._items]
    hostile.tokens = [MARKUP] * len(pointing.tokens)
    page = show(hostile)
    assert page.inner_text(".title") == page.get_attribute(".point", "title") == MARKUP
    assert page.locator(".token").first.inner_text() == MARKUP
    assert page.locator(".la-jax-explorer script, img[onerror]").count() == 0
    assert page.evaluate("window.ran") is None


@lengthy
def test_an_answer_without_boxes_opens_on_its_last_token(show, empty):
    assert shows(show(empty), empty.token(-1).heatmap())


def test_without_a_kernel_a_title_has_its_own_map_or_none(in_notebook, explanation):
    page = in_notebook(explanation)
    page.locator(".box").nth(1).click()
    assert shows(page, explanation.heatmap(1))
    page.evaluate("window.kernelIsGone = true")

    page.locator(".box").nth(2).click()
    assert page.inner_text(".title") == "blue triangle"
    assert not any(page.eval_on_selector(".heat", OPACITIES)[1])
    assert not any(page.inner_text(part) for part in (".reading", ".shares", ".bins"))
    assert page.locator(".la-jax-explorer [title*='% to the'], .word[title]").count() == 0
    page.wait_for_selector(".problem >> text=run the cell again")

    page.locator(".box").first.click()
    assert shows(page, explanation.heatmap(0)) and not page.is_visible(".problem")
    page.click(head(1, 2))
    assert not any(page.eval_on_selector(".heat", OPACITIES)[1])
    assert "% to the image" in page.get_attribute(head(1, 2), "title")


def test_the_image_keeps_its_colours_where_there_is_no_attention(in_notebook, explanation):
    stage = in_notebook(explanation).locator(".stage")
    shot = Image.open(io.BytesIO(stage.screenshot(style=".box { display: none }"))).convert("RGB")
    seen, own = (
        np.asarray(image.resize(explanation.grid[::-1], Image.Resampling.BOX), float)
        for image in (shot, explanation.result.image)
    )
    change, level = np.abs(seen - own).max(axis=-1), figures.levels(explanation.heatmap(0))
    unattended = level < 0.015
    assert np.ptp(own[unattended], axis=-1).max() > 50  # a coloured shape is among them
    assert change[unattended].max() < 8 and change.flat[level.argmax()] > 50


def test_it_says_when_nothing_was_found(in_notebook, empty):
    page = in_notebook(empty)
    assert page.inner_text(".nothing") == "Nothing was found: the answer has no box or point."


def test_it_says_when_an_answer_ended_before_its_first_box(in_notebook, tuned_locator, explanation):
    query = prompts.detect("red square")
    cut = tuned_locator.explain(explanation.result.image, query, max_new_tokens=2)
    assert "cut short" in in_notebook(cut).inner_text(".nothing")


def test_it_explains_its_underlines_and_shares(in_notebook, explanation):
    page = in_notebook(explanation)
    lines = "(all) => all.map((each) => getComputedStyle(each).borderBottom)"
    used, explained = (page.eval_on_selector_all(part, lines) for part in (".step", ".underline"))
    assert len(explained) == 3 and set(used) == set(explained)
    assert re.search("own: .*itself.*sink: the first token", page.inner_text(".parts"))
    assert not page.is_visible(".nothing")


def test_the_advice_on_a_shrunk_image_suits_explain(caplog):
    image, locator = Image.new("RGB", (448, 448)), Locator.load("demo")
    with caplog.at_level(logging.WARNING):
        locator.encode(image)
    assert "crop it first" in caplog.text and "tile in detect and ask" in caplog.text


def test_the_notebook_on_attention_shows_no_warning_of_shrinking():
    assert "is shrunk" not in (ROOT / "notebooks/2-where-does-it-look.ipynb").read_text("utf-8")


def test_a_view_that_fails_is_still_answered(pointing):
    widget = pointing.widget()
    with pytest.raises(OptionError, match="layer is 99"):
        widget.choice = widget.choice | {"layer": 99}
    assert widget.view["choice"] == widget.choice


def test_a_notebook_gets_the_widget_and_a_still_image(pointing):
    bundle, _ = pointing._repr_mimebundle_()
    assert set(bundle) == {"text/plain", "image/png", "application/vnd.jupyter.widget-view+json"}
    assert bundle["text/plain"] == repr(pointing)
