"""The object that users hold: a loaded model that answers questions about images."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax

from la_jax import prompts
from la_jax.config import DEFAULT_MODEL, Config, Options, Precision, Template
from la_jax.errors import EditError, LaJaxError, OptionError, or_raise
from la_jax.loading import Source, open_model, place
from la_jax.model.composite import LocateAnything
from la_jax.ops.devices import Devices, describe, find_devices, refuse_forked_child
from la_jax.ops.weights import Params
from la_jax.processing.images import ImageLike, path_of, read_image
from la_jax.processing.tiles import Tiling
from la_jax.processing.tokenizer import Tokenizer
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results
from la_jax.runtime.answering import answer_all
from la_jax.runtime.definition import Definition, Interceptor, refuse_outer_interceptors
from la_jax.runtime.engine import Engine
from la_jax.runtime.hooks.wiring import Hook
from la_jax.runtime.identity import model_digest
from la_jax.runtime.keywords import ONE_IMAGE, for_one_answer, refuse_visual_prompt, split_options
from la_jax.runtime.requests import Images, Item, ready_alone, with_visual_prompt
from la_jax.runtime.scene import Scene
from la_jax.runtime.scoring import AnswerLike, Score, force_answer, forced_ids
from la_jax.runtime.settings import keep_compiled_programs
from la_jax.runtime.several import as_list, only_image
from la_jax.runtime.sizing import batch_size_for
from la_jax.runtime.snapshot import Snapshot, frozen_copy, shared_mesh
from la_jax.runtime.tiled import answer_in_tiles

if TYPE_CHECKING:
    from la_jax.explain import Explanation

Results = Result | Any  # a list of results for a list of images


class Locator:
    """Safe to share between threads. `**options` everywhere are the fields of `Options`,
    `ask_many`'s `tile` and `tile_overlap`, and the visual prompt that `ask` describes.

    The methods from `detect` to `gui` give a list of results for a list of images.

    `Locator.load` opens a checkpoint; the constructor takes what `la_jax.load` gives, changed as
    you like. Each call uses the parameters and the model's code as they are at that moment.
    """

    _engine: Engine

    def __init__(
        self,
        config: Config,
        params: Params,
        tokenizer: Tokenizer,
        *,
        device: str | jax.Device | None = None,  # by default, where the parameters are
        model_class: type[LocateAnything] = LocateAnything,
    ) -> None:
        mesh, home = shared_mesh(params), getattr(jax.tree.leaves(params)[0], "device", None)
        home = home if mesh is None else mesh.local_devices[0]
        devices = find_devices(device or (home if isinstance(home, jax.Device) else "auto"))
        if device and mesh is not None:
            params = jax.device_put(params, devices[0])
        self._build(Definition.of(model_class(config)), params, tokenizer, devices)
        self._config, self.files = config, ()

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
        max_side: int | None = None,
        base: Source | None = None,
    ) -> "Locator":
        """Open `demo`, a file, a folder or a Hub id, and keep compiled programs on disk."""
        checkpoint, config, devices = open_model(
            model,
            mmproj,
            revision,
            precision,
            vision_precision,
            device,
            max_patches,
            max_side,
            base,
        )
        keep_compiled_programs()
        params = place(checkpoint, config, devices[0])
        locator = cls(config, params, checkpoint.tokenizer, device=device)
        locator.files = checkpoint.files
        return locator

    @property
    def config(self) -> Config:
        return self._config  # the engine may share an equal one with other checkpoints

    @property
    def params(self) -> Params:
        """Assigning to it, or to any of its entries, changes this Locator."""
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params = frozen_copy(params, self._engine.devices[0])

    @property
    def files(self) -> tuple[Path, ...]:
        """The checkpoint's files, if there is one and `params` are still as it has them."""
        return self._files if self._loaded.holds_for(self._params) else ()

    @files.setter
    def files(self, files: tuple[Path, ...]) -> None:
        self._files, self._loaded = files, Snapshot(self._params)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    @property
    def backend(self) -> str:
        """What does the arithmetic, and where, in words."""
        engine = self._engine
        devices = tuple(engine.everywhere.device_set) if engine.everywhere else engine.devices
        return describe(self.config, devices)

    def with_params(self, params: Params) -> Self:
        """The same model with other parameters. This Locator stays as it is."""
        return self._derived(self._engine.definition, params)

    def with_interceptor(self, interceptor: Interceptor) -> Self:
        """The same weights under a function that `flax.linen.intercept_methods` would take.

        It runs while a program is traced. This Locator stays as it is.
        """
        if not callable(interceptor):
            raise EditError(
                f"{interceptor!r} is no interceptor: give a function of four arguments."
            )
        own = self._engine.definition
        definition = Definition.of(own.model, [interceptor, *own.interceptors])
        return self._derived(definition.with_hooks(own.hooks), self._params)

    def with_hooks(self, hooks: Mapping[str, Hook]) -> Self:
        """The same weights, with each named activation `x` replaced by `function(x, at)`.

        `*` matches within one part of a name, and `at` is an `At`. This Locator stays as it is.
        """
        other, engine = copy.copy(self), self._current_engine().with_hooks(hooks)
        other._engine, other._params = engine, frozen_copy(self._params, engine.devices[0])
        return other

    def activation_names(self) -> list[str]:
        """The names that `with_hooks` takes."""
        return self._current_engine().activation_names()

    def encode(self, image: ImageLike | Scene, template: Template = "jinja") -> Scene:
        """Do all the work that depends on the image alone, once for any number of questions."""
        engine, image = self._current_engine(), only_image(image, ONE_IMAGE)
        if isinstance(image, Scene):
            return engine.adopt(image, template)
        patches = engine.patches_of(read_image(image), path_of(image))
        return engine.encode(patches, template, engine.devices[0])

    def ask(self, image: Images, prompt: Prompt, **options: Any) -> Result:
        """Put a sentence to the model as it is. The methods below word it for you.

        Of a list of images, `<image-N>` places the Nth, and the answer is about the first. The
        keywords `visual_prompt`, `visual_prompt_box`, `visual_prompt_box_format` and
        `replace_text` show what to find, which the published weights were not trained for.
        """
        return or_raise(next(self.ask_many([(image, prompt)], **options)))

    def ask_many(
        self,
        pairs: Iterable[Item],
        batch_size: int | None = None,
        *,
        tile: int | tuple[int, int] | None = None,
        tile_overlap: float | None = None,
        **options: Any,
    ) -> Iterator[Result | LaJaxError]:
        """Answer each (image, prompt), lazily and in order. A bad one yields its error.

        Neighbours with the same image share its encoding. Sampling depends on the seed and on an
        item's index: its place here, or a third element if it has one. With `tile`, which is a
        width and a height, each image is searched in tiles of that size.
        """
        engine, tiling = self._current_engine(), Tiling.of(tile, tile_overlap)
        settings, visual = split_options(options, tile)
        size = None if batch_size is None else batch_size_for(engine, batch_size)

        def ask(items: Iterable[Item]) -> Iterator[Result | LaJaxError]:
            answers = answer_all(engine, with_visual_prompt(engine, items, visual), settings, size)
            return (each if isinstance(each, LaJaxError) else each.result for each in answers)

        return ask(pairs) if tiling is None else answer_in_tiles(ask, pairs, tiling)

    def detect(
        self,
        image: Images,
        classes: str | Iterable[str],
        *,
        classes_per_query: int | None = None,
        **options: Any,
    ) -> Results:
        """Every instance of each class.

        They are asked for in groups, by default of `config.classes_per_query`. Any that an answer
        leaves out is asked for once more.
        """
        names = prompts.detect(classes).classes
        size = self.config.classes_per_query if classes_per_query is None else classes_per_query
        return self._about_each(image, prompts.detect_in_groups(names, size), options, names)

    def detect_visual_prompt(
        self, image: Images, visual_prompt: Images | None = None, **options: Any
    ) -> Results:
        """Everything like an example. The published weights were not trained for this."""
        if not VisualPrompt.of(options := options | {"visual_prompt": visual_prompt}):
            raise OptionError("There is no example: give visual_prompt or visual_prompt_box.")
        return self._about_each(image, [prompts.category_set()], options)

    def ground(
        self, image: Images, phrase: str, *, single: bool = False, **options: Any
    ) -> Results:
        """Everything that fits a description, or with `single` the one thing."""
        task = prompts.ground_one if single else prompts.ground
        return self._about_each(image, [task(phrase)], options)

    def point(self, image: Images, phrase: str, **options: Any) -> Results:
        """Points in place of boxes."""
        return self._about_each(image, [prompts.point(phrase)], options)

    def find_text(self, image: Images, text: str, **options: Any) -> Results:
        """Where these words are written."""
        return self._about_each(image, [prompts.find_text(text)], options)

    def read_text(self, image: Images, **options: Any) -> Results:
        """All the writing, each box labelled with its words."""
        return self._about_each(image, [prompts.read_text()], options)

    def gui(self, image: Images, phrase: str, **options: Any) -> Results:
        """A region of a user interface."""
        return self._about_each(image, [prompts.gui(phrase)], options)

    def score(self, image: Images, prompt: Prompt, answer: AnswerLike, **options: Any) -> Score:
        """How likely the model finds an answer, given as text, token ids or a `Result`."""
        engine = self._current_engine()
        settings, visual = for_one_answer("score", prompt, options)
        token_ids, query = forced_ids(engine, answer), None
        if visual or as_list(image)[1:]:
            items = with_visual_prompt(engine, [(image, prompt)], visual)
            scene, prompt, query = ready_alone(engine, items, settings)
        else:
            scene = self.encode(as_list(image)[0], settings.template)
        return force_answer(engine, scene, prompt, token_ids, settings, query).score

    def explain(
        self,
        image: ImageLike | Scene,
        prompt: Prompt,
        *,
        answer: AnswerLike | None = None,
        **options: Any,
    ) -> "Explanation":
        """`ask`, along with where the model looked for each token. It can be given its `answer`."""
        from la_jax.explain import Explanation  # only here, for a quicker start

        refuse_visual_prompt(options)
        engine, (settings, _) = self._current_engine(), for_one_answer("explain", prompt, options)
        token_ids = None if answer is None else forced_ids(engine, answer)
        scene = self.encode(image, settings.template)
        explanation = Explanation(engine, scene, prompt, settings, token_ids)
        if not isinstance(image, Scene):  # as in `ask`, encoding counts where it was done
            for stage, seconds in scene.timings.items():
                explanation.result.timings[stage] += seconds
        return explanation

    def __repr__(self) -> str:
        source = f" {self.files[0]}" if self.files else ""
        return f"<Locator{source}: {self.backend}>"

    def _about_each(
        self,
        image: Images,
        queries: Sequence[Prompt],
        options: Mapping[str, Any],
        classes: Sequence[str] = (),
    ) -> Results:
        """Each image's answers to all the queries, joined."""
        is_list = isinstance(image, list | tuple)
        images: Any = image if is_list else [image]
        # A stream can be read only once.
        read = (read_image(each) if hasattr(each, "read") else each for each in images)
        alone = (only_image(each, "One prompt with several images is for ask.") for each in read)
        items = ((each, query, index) for each in alone for index, query in enumerate(queries))
        answers, results = map(or_raise, self.ask_many(items, **options)), []
        while own := list(islice(answers, len(queries))):
            results.append(merge_results(own, classes if own[0].classes else ()))
        return results if is_list else results[0]

    def _current_engine(self) -> Engine:
        refuse_forked_child()
        refuse_outer_interceptors()
        self._engine = engine = self._engine.up_to_date(self._params)
        return engine

    def _is_on_cpu(self) -> bool:
        return self._engine.is_on_cpu

    def _digest(self, options: Options) -> str:
        """What stored answers know this model by."""
        return model_digest(self._current_engine(), self.files, options)

    def _hook_patterns(self) -> list[str]:
        return [pattern for pattern, _ in self._engine.definition.hooks.pairs]

    def _build(
        self, definition: Definition, params: Params, tokenizer: Tokenizer, devices: Devices
    ) -> None:
        self._params = frozen_copy(params, devices[0])
        self._engine = Engine(definition, self._params, tokenizer, devices, owner=object())

    def _derived(self, definition: Definition, params: Params) -> Self:
        other = copy.copy(self)
        other._build(definition, params, self.tokenizer, self._engine.devices)
        return other
