"""Each analysis finds the demo's blue triangle, and agrees with the primitives that it uses."""

import io
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image, ImageOps

from benchmarks.compilations import counting_compilations
from la_jax import LaJaxError, LocateAnything, Locator, analysis, prompts, unpack
from tests.edits.helpers import scaling
from tests.support import SCENES, lengthy, slow

QUERY = prompts.detect("blue triangle")
BOX = "<ref>blue triangle</ref><box><50><400><450><700></box>"  # what the model answers
LAST = "language/layer_2"


@pytest.fixture(scope="module")
def scene(tuned_locator):
    return tuned_locator.encode(SCENES / "08.png")


@pytest.fixture(scope="module")
def job(tuned_locator, scene):
    return tuned_locator, scene, QUERY


@pytest.fixture(scope="module")
def inside(tuned_locator, scene):
    cells = np.zeros(scene.token_grid, bool)
    cells.flat[scene.cells_in(tuned_locator.ask(scene, QUERY).xyxy[0])] = True
    return cells


@pytest.fixture(scope="module")
def blank(tuned_locator, scene):
    return tuned_locator.encode(Image.new("RGB", scene.image.size, scene.image.getpixel((-1, -1))))


def coordinates(locator, scene, mode="fast"):
    return locator.score(scene, QUERY, BOX, mode=mode).log_probabilities[-5:-1]


def texts(figure):
    """All that a figure says, once it has been drawn."""
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize("mode", ["fast", "slow"])
@slow
def test_patching_follows_the_box_from_the_object_to_the_answer(job, scene, mode):
    given = {"into": ImageOps.mirror(scene.image), "mode": mode}
    analysis.patch_activations(*job, layers=[0], regions={}, **given)
    with counting_compilations() as compiled:
        sweep = analysis.patch_activations(*job, **given)
    assert not compiled
    effect = dict(zip(sweep.regions, sweep.effect.T, strict=True))
    assert effect["object"][0] > 0.9 and abs(effect["box"][0]) < 0.1
    assert effect["background"].max() < 0.1
    # The last layer's output at the box's positions is all that the logits depend on.
    np.testing.assert_allclose(sweep.effect[-1], [0, 0, 0, 0, 1], atol=1e-3)
    np.testing.assert_allclose(sweep.goal, coordinates(*job[:2], mode), atol=1e-3)
    assert {"object", "box"} <= set(texts(sweep.plot()))


@slow
def test_knockout_finds_the_layer_that_reads_the_object(job, scene):
    analysis.knock_out_attention(*job, layers=[0], regions={})
    with counting_compilations() as compiled:
        sweep = analysis.knock_out_attention(*job)
        dropped = analysis.knock_out_attention(*job, layers=[1, 2], window=2, renormalise=False)
        whole = analysis.knock_out_attention(
            *job,
            layers=[0],
            window=9,
            regions={"_$x^$": (0, 0, *scene.image.size)},
            readers=["prompt", "answer", "box"],
        )
    assert not compiled
    assert sweep.regions == ["object", "background", "prompt", "answer"]
    assert sweep.effect[1, 0] == sweep.effect.min() < -10 and abs(sweep.effect[0, 0]) < 0.1
    assert abs(sweep.effect[:, 1]).max() < 0.1
    # Layer 1 makes up for layer 2, unless attention that is sent elsewhere misleads the model.
    assert max(dropped.effect[0, 0], sweep.effect[2, 0]) < -10 and -5 < dropped.effect[1, 0] < -1
    assert "_$x^$" in texts(whole.plot())

    def blind(weights, at):
        kept = jnp.where(~at.is_image[:, None, None] & at.keys.is_image, 0, weights)
        return kept / kept.sum(axis=-1, keepdims=True)

    hooked = job[0].with_hooks({"language/layer_*/attention/heads/weights": blind})
    np.testing.assert_allclose(whole.log_probabilities[0, 0], coordinates(hooked, scene), atol=0.05)


@lengthy
def test_the_coordinate_lens_ends_at_the_models_own_probabilities(job, scene):
    hooked = job[0].with_hooks({LAST: lambda x, at: x + jnp.roll(x, 1, axis=-1)})
    lens, changed = (
        analysis.coordinate_lens(locator, scene, QUERY, answer=BOX) for locator in (job[0], hooked)
    )
    assert lens.values.tolist() == [50, 400, 450, 700]
    assert lens.probabilities[0].max() < 0.2 and lens.probabilities[-1].min() > 0.99
    expected = coordinates(hooked, scene)
    np.testing.assert_allclose(np.log(changed.probabilities[-1]), expected, atol=0.02)
    assert expected.min() < -0.1 and "y2 = 700" in texts(lens.plot())


@lengthy
def test_the_image_lens_reads_a_token_that_is_planted_in_one_cell(tuned_locator, scene):
    (token,) = tuned_locator.tokenizer.encode("green")
    planted = 100 * unpack(tuned_locator.params["language"]["embedding"])[token]
    hook = {LAST: lambda x, at: jnp.where(at.cells[:, None] == 8, planted, x)}
    lens = analysis.image_lens(tuned_locator.with_hooks(hook), scene, ["red", "green"])
    assert lens.tokens.shape == (3, *scene.token_grid) and lens.tokens[2, 1, 2] == "green"
    assert np.argwhere(lens.words["green"] > 0.9).tolist() == [[2, 1, 2]]
    assert lens.words["red"].max() < 0.9
    assert "green" in texts(lens.plot(layers=[-1]))
    assert any("green up to" in text for text in texts(lens.plot("green")))


@slow
def test_the_lens_refuses_a_hook_that_it_would_miss(tuned_locator, scene):
    hooked = tuned_locator.with_hooks({"language/final_norm": lambda x, at: 2 * x})
    with pytest.raises(LaJaxError, match="hook the last layer instead"):
        analysis.coordinate_lens(hooked, scene, QUERY, answer=BOX)


@slow
def test_occlusion_marks_the_object(job, scene, inside, blank):
    analysis.occlusion_map(*job, side=99)
    with counting_compilations() as compiled:
        found = analysis.occlusion_map(*job)
    assert not compiled
    assert found.heat[inside].min() > 1 > abs(found.heat[~inside]).max()
    assert {"attention", "occlusion"} <= {text.partition(":")[0] for text in texts(found.plot())}

    pointed = analysis.occlusion_map(job[0], scene, prompts.point("blue triangle")).heat
    assert pointed.max() > 0.1 and inside.flat[pointed.argmax()]

    alone = np.array(blank.image_tokens)
    alone[13] = scene.image_tokens[13]
    one = scene.with_image_tokens(alone)
    heat = analysis.occlusion_map(job[0], one, QUERY, answer=BOX, side=1, blank=blank).heat
    lost = (coordinates(job[0], one) - coordinates(job[0], blank)).sum()
    assert np.flatnonzero(heat).tolist() == [13] and heat.sum() == pytest.approx(lost, abs=1e-3)


@pytest.mark.parametrize("edit", ["hook", *(pytest.param(e, marks=slow) for e in ("", "method"))])
@slow
def test_gradients_add_up_to_what_the_image_gives_the_box(job, scene, inside, blank, edit):
    locator = plain = job[0]
    if edit == "hook":
        locator = plain.with_hooks({"language/final_norm": lambda x, at: 0.5 * x})
    elif edit:
        locator = plain.with_interceptor(scaling(("language", "final_norm"), 0.5))
    scene, blank = (locator.encode(each.image) for each in (scene, blank))
    found = analysis.gradient_map(locator, scene, QUERY, answer=BOX, blank=blank, steps=32)
    gain, unedited = (
        (coordinates(each, scene.image) - coordinates(each, blank.image)).sum()
        for each in (locator, plain)
    )
    assert found.heat.sum() == pytest.approx(gain, rel=0.1)
    assert not edit or gain < 0.7 * unedited
    assert found.heat[inside].sum() > 0.85 * abs(found.heat).sum()


@lengthy
def test_deletion_tells_a_true_map_from_a_false_one(job, scene, inside, blank):
    fine = inside.repeat(2, axis=0).repeat(2, axis=1)
    maps = {"true": inside, "$false^$": ~inside, "patches": fine}
    coordinates(*job[:2])
    with counting_compilations() as compiled:
        curves = analysis.deletion_curves(*job, maps, blank=blank)
    assert "jit(force)" not in compiled and len(compiled) < 3
    deleted, inserted = curves.deletion_area, curves.insertion_area
    assert deleted["true"] == deleted["patches"] < 0.25 < deleted["random"] < deleted["$false^$"]
    assert inserted["true"] > inserted["random"] > 0.25 > inserted["$false^$"]
    ends = [np.exp(coordinates(job[0], each).mean()) for each in (scene, blank)]
    np.testing.assert_allclose(curves.deletion["true"][[0, -1]], ends, rtol=1e-3)
    np.testing.assert_allclose(curves.insertion["random"][[-1, 0]], ends, rtol=1e-3)
    assert any(text.endswith("$false^$") for text in texts(curves.plot()))


@lengthy
def test_heads_are_ranked_over_the_questions_that_have_boxes(job, scene, caplog, capsys):
    circles, wrong = prompts.detect("green circle"), BOX.replace("<50>", "<400>")
    asked = [(scene, QUERY), ("missing.png", QUERY), (scene, prompts.detect("red square"))]
    found = analysis.rank_heads(job[0], iter([*asked, (scene, circles), (scene, QUERY, wrong)]))
    assert found.questions == [0, 3, 4] and "missing.png" in caplog.text
    assert "Heads" in capsys.readouterr().err  # the progress bar
    np.testing.assert_allclose(found.inside[0], job[0].explain(*job[1:]).box(0).inside(), atol=1e-6)
    best = found.ranking[0]
    assert best.layer > 0 and best.inside == pytest.approx(found.inside.mean(axis=0).max())
    assert found.inside[2].max() < 0.5 * found.inside[0].max()
    assert f"layer {best.layer}, head {best.head}" in texts(found.plot())


@lengthy
def test_the_index_chooses_among_boxes_and_points(tuned_locator, scene):
    text = BOX + "<box><100><200></box><box><1><2><3><4></box>"
    result = tuned_locator.score(scene, QUERY, text).result

    def values(answer, index):
        lens = analysis.coordinate_lens(tuned_locator, scene, QUERY, answer=answer, index=index)
        return dict(zip(lens.names, lens.values.tolist(), strict=True))

    assert values(text, 2) == {"x": 100, "y": 200}
    assert values(text, 1) == values(result[1], 0) == {"x1": 1, "y1": 2, "x2": 3, "y2": 4}


@slow
def test_a_subclass_is_the_model_that_is_analysed(tuned_locator):
    class Blind(LocateAnything):
        def embed(self, token_ids, image_tokens=None):
            return super().embed(token_ids, None if image_tokens is None else 0 * image_tokens)

    parts = tuned_locator.config, tuned_locator.params, tuned_locator.tokenizer
    job = Locator(*parts, model_class=Blind), SCENES / "08.png", QUERY
    for make in analysis.gradient_map, analysis.occlusion_map:
        assert not make(*job, answer=BOX).heat.any()
    assert analysis.coordinate_lens(*job, answer=BOX).probabilities[-1].prod() < 0.01


def test_the_models_labels_stay_text(job, inside):
    curves = analysis.deletion_curves(*job, inside, steps=1)
    assert "$a^$\\n" in texts(replace(curves, label="$a^$\n").plot())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("coordinate_lens", {"index": 1}, "from 0 to 0"),
        ("coordinate_lens", {"answer": "<ref>a</ref>"}, "no box or point"),
        ("occlusion_map", {"side": 0}, "side is 0"),
        ("occlusion_map", {"blank": Image.new("RGB", (168, 112))}, "give them one size"),
        ("gradient_map", {"steps": 0.5}, "steps is 0.5"),
        ("deletion_curves", {"maps": np.ones((6, 5))}, r"\(6, 5\): give one of .* \(5, 6\)"),
        ("deletion_curves", {"maps": np.full((5, 6), np.nan)}, "finite"),
        ("knock_out_attention", {"readers": "text"}, "use one of object, background"),
        ("knock_out_attention", {"layers": 1}, "give a list"),
        ("knock_out_attention", {"layers": [3]}, "from 0 to 2"),
        ("knock_out_attention", {"regions": {"box": (0, 0)}}, "names other than"),
        ("patch_activations", {"into": SCENES / "08.png"}, "nothing to restore"),
        ("patch_activations", {"into": None, "name": "projector"}, "use language/layer_"),
    ],
)
def test_mistakes_get_one_line(job, name, arguments, message):
    with pytest.raises(LaJaxError, match=message) as caught:
        getattr(analysis, name)(*job, **arguments)
    assert "\n" not in str(caught.value)
