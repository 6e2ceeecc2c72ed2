"""An edited model is trained, saved and loaded, and its weights never forget its code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import la_jax
from la_jax import LaJaxError, Locator, source
from la_jax.checkpoints import open_checkpoint
from la_jax.conversion import convert
from la_jax.evaluation import evaluate
from la_jax.model import qwen2
from la_jax.training import Recipe, read_log, read_training_set, train
from tests.research.conftest import IMAGE, QUERY
from tests.support import lengthy

RECIPE = Recipe(rank=2, steps=2, batch_size=2, holdout=0)
SKIPPED = [1]


class Skipped(qwen2.Layer):
    def __call__(self, x, past, at):
        return x, past


class Language(la_jax.Qwen2):
    def make_layer(self, index, name):
        return (Skipped if index in SKIPPED else qwen2.Layer)(self.config, name=name)


class Shallow(la_jax.LocateAnything):
    """It skips a layer, and has a parameter of its own."""

    def setup(self):
        self.vision = la_jax.MoonViT(self.config.vision)
        self.projector = la_jax.Projector(self.config)
        self.language = Language(self.config.language)
        self.gain = self.param("gain", jax.nn.initializers.ones, ())

    def encode_image(self, patches, grid):
        return self.gain * super().encode_image(patches, grid)


class Ranking(la_jax.LocateAnything):
    def encode_image(self, patches, grid):
        tokens = super().encode_image(patches, grid)
        norms = jnp.linalg.norm(tokens, axis=1)
        return jnp.where((norms >= jnp.median(norms))[:, None], tokens, tokens.mean(axis=0))


class Halved(la_jax.Dropping):
    def keeps(self, layer, x, is_image):
        if layer == 1:
            return jnp.argsort(jnp.argsort(-jnp.linalg.norm(x, axis=1))) < is_image.sum() // 2
        return None


def total(locator, answer):
    return locator.score(IMAGE, QUERY, answer, mode="slow").total


@pytest.fixture(scope="module")
def shallow(core):
    return Locator(core[0], core[1] | {"gain": np.float32(0.9)}, core[2], model_class=Shallow)


@pytest.fixture(scope="module")
def shapes():
    return read_training_set("demo").first(2)


def test_the_shipped_source_counts_as_no_edit():
    assert not source.edited_model_files(), "write these digests into SHIPPED in source.py"


@pytest.mark.parametrize("name", ["model", "m.gguf", "m.orbax"])
@lengthy
def test_a_saved_model_comes_back_only_with_its_edits(shallow, answer, tmp_path, name):
    shallow.save(path := tmp_path / name)
    for load in Locator.load, la_jax.load:
        with pytest.raises(LaJaxError, match="model_class=Shallow"):
            load(path)
    with pytest.raises(LaJaxError, match=r"model_class=Shallow.*save"):
        convert(open_checkpoint(path), tmp_path / "other")
    loaded = Locator.load(path, precision="exact", model_class=Shallow)
    assert total(loaded, answer) == pytest.approx(total(shallow, answer), rel=1e-5)
    assert "head" not in la_jax.load(path, ignore_edits=True)[1]["language"]
    SKIPPED[0] = 2
    try:
        with pytest.raises(LaJaxError, match="computed something else"):
            Locator.load(path, model_class=Shallow)
    finally:
        SKIPPED[0] = 1


def test_edited_weights_are_saved_in_any_type_and_hooks_are_not(exact_locator, core, tmp_path):
    lora = jax.tree.map(lambda x: x + 0.01, la_jax.lora_parameters(core[1], rank=2))
    adapted = exact_locator.with_params(la_jax.with_lora(core[1], lora))
    for name, kind, error in ("m.gguf", "q8_0", 1e-2), ("whole", None, 1e-7), ("peft", None, 1e-7):
        adapted.save(tmp_path / name, kind, layout="peft" if name == "peft" else None)
        both = (la_jax.unpack(p) for p in (adapted.params, la_jax.load(tmp_path / name)[1]))
        weights = (p["language"]["layer_1"]["mlp"]["up"]["weight"] for p in both)
        np.testing.assert_allclose(*weights, atol=error)
    with pytest.raises(LaJaxError, match="Hooks are neither"):
        adapted.with_hooks({"projector": lambda x, at: x}).save(tmp_path / "hooked")


@lengthy
def test_a_model_with_a_skipped_layer_is_trained_and_loaded(shallow, shapes, answer, tmp_path):
    tuned = train(shallow, shapes, run := tmp_path / "run", RECIPE)
    assert tuned.params["gain"] != shallow.params["gain"]
    assert not tuned.params["language"]["layer_1"]["mlp"]["up"]["weight"].b.any()
    tuned.save(tmp_path / "saved")
    for path in run, tmp_path / "saved":
        loaded = Locator.load(path, precision="exact", model_class=Shallow)
        assert total(loaded, answer) == pytest.approx(total(tuned, answer), rel=1e-4)
    with pytest.raises(LaJaxError, match="model_class=Shallow"):
        Locator.load(run)
    assert total(train(shallow, shapes, run, RECIPE), answer) == total(tuned, answer)
    with pytest.raises(LaJaxError, match="another model"):
        train(shallow.with_params(shallow.params | {"gain": np.float32(1)}), shapes, run, RECIPE)


@lengthy
def test_a_run_remembers_a_patch_a_loss_and_an_optimizer(shapes, tmp_path, monkeypatch):
    def loss(logits, targets):
        return 0 * logits[:, 0] + 7

    own = {"loss": loss, "optimizer": optax.adagrad(0.1)}
    with monkeypatch.context() as patching:
        patching.setattr(qwen2, "rotate_halves", lambda x, rope: x)
        train("demo", shapes, tmp_path / "run", RECIPE, **own)
        convert(open_checkpoint(tmp_path / "run"), tmp_path / "adapter", layout="peft")
        Locator.load(tmp_path / "adapter")
        with pytest.raises(LaJaxError, match="another loss; another optimizer"):
            train("demo", shapes, tmp_path / "run", RECIPE, optimizer=optax.adagrad(0.2))
    assert [entry["loss"] for entry in read_log(tmp_path / "run")] == pytest.approx([7, 7])
    for name in "run", "adapter":
        with pytest.raises(LaJaxError, match=r"patch of la_jax.model.qwen2.rotate_halves"):
            Locator.load(tmp_path / name)
    with pytest.raises(LaJaxError, match="other edits"):
        train("demo", shapes, tmp_path / "run", RECIPE, **own)


@lengthy
@pytest.mark.parametrize("model_class", [Ranking, Halved])
def test_a_locator_agrees_with_the_functional_core(exact_locator, core, answer, model_class):
    config, params, tokenizer = core
    inputs = *la_jax.prepare(config, tokenizer, IMAGE, QUERY), np.array(answer.token_ids)
    pure = jax.jit(lambda p: la_jax.score(config, p, *inputs, model_class=model_class))(params)
    edited = Locator(*core, model_class=model_class)
    found = edited.score(IMAGE, QUERY, answer)
    np.testing.assert_allclose(found.log_probabilities, pure, atol=2e-3)
    assert abs(found.total - exact_locator.score(IMAGE, QUERY, answer).total) > 0.02


def test_fewer_image_tokens_are_refused_with_the_way_that_works(core):
    class Fewer(la_jax.LocateAnything):
        def encode_image(self, patches, grid):
            return super().encode_image(patches, grid)[::2]

    with pytest.raises(LaJaxError, match=r"la_jax.Dropping"):
        Locator(*core, model_class=Fewer).encode(IMAGE)


@lengthy
def test_dropping_is_hiding_the_tokens_from_later_layers(exact_locator, answer, shapes, tmp_path):
    dropping = Locator.load("demo", model_class=Halved)
    explanation = dropping.explain(IMAGE, QUERY, answer=answer)
    weights = explanation.token(0).weights()[0]
    is_image = la_jax.prepare(dropping.config, dropping.tokenizer, IMAGE, QUERY).token_ids
    is_image = np.flatnonzero(is_image == dropping.config.tokens.image)
    is_gone = ~weights[2][:, is_image].any(axis=0)
    assert is_gone.sum() == -(-len(is_image) // 2) and weights[0][:, is_image].all()

    def hide(scores, at):
        return jnp.where(at.keys.is_image & jnp.asarray(is_gone)[at.keys.cells], -jnp.inf, scores)

    hiding = exact_locator.with_hooks({"language/layer_[12]/attention/heads/scores": hide})
    assert total(dropping, answer) == pytest.approx(total(hiding, answer), rel=0.03, abs=0.02)
    tuned = train(dropping, shapes, tmp_path / "run", RECIPE)
    assert not (tmp_path / "run" / "base.gguf").exists()
    dataset = la_jax.read_dataset("demo").first(2)
    scores = (
        evaluate(each, dataset, max_new_tokens=64).score for each in (dropping, exact_locator)
    )
    assert next(scores) < next(scores)
    assert total(tuned, answer) != total(dropping, answer)
