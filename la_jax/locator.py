"""The object that users hold: a loaded model that answers questions about pictures."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from la_jax import prompts
from la_jax.config import DEFAULT_MODEL, Config, Options, Precision, Template
from la_jax.errors import LaJaxError
from la_jax.loading import Source, open_model, place
from la_jax.ops.devices import describe, find_devices
from la_jax.ops.weights import Params
from la_jax.processing.images import ImageLike, path_of, read_image
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results
from la_jax.runtime.answering import answer_all, batch_rows
from la_jax.runtime.engine import Engine
from la_jax.runtime.requests import Item
from la_jax.runtime.scene import Scene
from la_jax.runtime.settings import keep_compiled_programs

if TYPE_CHECKING:
    from la_jax.explain import Explanation


class Locator:
    """Safe to share between threads. `**options` everywhere are the fields of `Options`.

    `Locator.load` opens a checkpoint; the constructor takes what `la_jax.load` gives, changed as
    you like.
    """

    def __init__(
        self,
        config: Config,
        params: Params,
        tokenizer: Tokenizer,
        *,
        device: str | jax.Device | None = None,  # by default, where the parameters are
    ) -> None:
        home = getattr(jax.tree.leaves(params)[0], "device", None)
        device = device or (home if isinstance(home, jax.Device) else "auto")
        self._engine = Engine(config, params, tokenizer, find_devices(device))
        self.files: tuple[Path, ...] = ()  # of the checkpoint, if it came from one

    @classmethod
    def load(
        cls,
        model: Source = DEFAULT_MODEL,
        mmproj: Source | None = None,
        precision: Precision = "tuned",
        *,
        vision_precision: Precision | None = None,
        device: str | jax.Device = "auto",
        revision: str | None = None,
        max_patches: int | None = None,
    ) -> "Locator":
        """Open `demo`, a file, a folder or a Hub id, and keep compiled programs on disk."""
        checkpoint, config, devices = open_model(
            model, mmproj, revision, precision, vision_precision, device, max_patches
        )
        keep_compiled_programs()
        params = place(checkpoint, config, devices[0])
        locator = cls(config, params, checkpoint.tokenizer, device=device)
        locator.files = checkpoint.files
        return locator

    @property
    def config(self) -> Config:
        return self._engine.config

    @property
    def params(self) -> Params:
        return self._engine.params

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    @property
    def backend(self) -> str:
        """What does the arithmetic, and where, in words."""
        return describe(self.config, self._engine.devices)

    def encode(self, image: ImageLike | Scene, template: Template = "jinja") -> Scene:
        """Do all the work that depends on the picture alone, once for any number of questions."""
        engine = self._engine
        if isinstance(image, Scene):
            return engine.adopt(image, template)
        cut = engine.cut(read_image(image), path_of(image))
        return engine.encode(cut, template, engine.devices[0])

    def ask(self, image: ImageLike | Scene, prompt: Prompt, **options: Any) -> Result:
        """Put a sentence to the model as it is. The methods below word it for you."""
        return _or_raise(next(self.ask_many([(image, prompt)], 1, **options)))

    def ask_many(
        self, pairs: Iterable[Item], batch_size: int | None = None, **options: Any
    ) -> Iterator[Result | LaJaxError]:
        """Answer each (picture, prompt), lazily and in order. A bad one yields its error.

        Neighbours with the same picture share its encoding. Sampling depends on the seed and on an
        item's index: its place here, or a third element if it has one.
        """
        rows = batch_rows(self._engine, batch_size)
        answers = answer_all(self._engine, pairs, Options(**options), rows)
        return (each if isinstance(each, LaJaxError) else each.result for each in answers)

    def detect(
        self,
        image: ImageLike | Scene,
        classes: str | Iterable[str],
        *,
        classes_per_query: int | None = None,
        **options: Any,
    ) -> Result:
        """Every instance of each class. Ask for a long list in groups: the model garbles it."""
        queries = prompts.detect_in_groups(classes, classes_per_query)
        answers = self.ask_many([(image, query) for query in queries], **options)
        names = [name for query in queries for name in query.classes]
        return merge_results([_or_raise(answer) for answer in answers], names)

    def ground(
        self, image: ImageLike | Scene, phrase: str, *, single: bool = False, **options: Any
    ) -> Result:
        """Everything that fits a description, or with `single` the one thing."""
        task = prompts.ground_one if single else prompts.ground
        return self.ask(image, task(phrase), **options)

    def point(self, image: ImageLike | Scene, phrase: str, **options: Any) -> Result:
        """Points in place of boxes."""
        return self.ask(image, prompts.point(phrase), **options)

    def find_text(self, image: ImageLike | Scene, text: str, **options: Any) -> Result:
        """Where these words are written."""
        return self.ask(image, prompts.find_text(text), **options)

    def read_text(self, image: ImageLike | Scene, **options: Any) -> Result:
        """All the writing, each box labelled with its words."""
        return self.ask(image, prompts.read_text(), **options)

    def gui(self, image: ImageLike | Scene, phrase: str, **options: Any) -> Result:
        """A region of a user interface."""
        return self.ask(image, prompts.gui(phrase), **options)

    def explain(self, image: ImageLike | Scene, prompt: Prompt, **options: Any) -> "Explanation":
        """`ask`, along with where the model looked for each token."""
        from la_jax.explain import Explanation  # a layer above this one, and only needed here

        settings = Options(**options)
        prompts.check_prompt(prompt)  # before the picture, which may take minutes
        scene = self.encode(image, settings.template)
        explanation = Explanation(self._engine, scene, prompt, settings)
        if not isinstance(image, Scene):  # as in `ask`, encoding counts where it was done
            for stage, seconds in scene.timings.items():
                explanation.result.timings[stage] += seconds
        return explanation

    def __repr__(self) -> str:
        source = f" {self.files[0]}" if self.files else ""
        return f"<Locator{source}: {self.backend}>"


def _or_raise(answer: Result | LaJaxError) -> Result:
    if isinstance(answer, LaJaxError):
        raise answer
    return answer
