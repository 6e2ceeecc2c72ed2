"""The object that users hold: a loaded model that answers questions about images."""

import copy
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import reduce
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax

from la_jax import prompts
from la_jax.checkpoints.checkpoint import Base, Checkpoint
from la_jax.config import DEFAULT_MODEL, Config, Options, Precision, Template, check_count
from la_jax.errors import EditError, OptionError, or_raise
from la_jax.feeds import polled
from la_jax.filters import Filters
from la_jax.loading import ModelName, Origin, checkpoint_of, open_model, place
from la_jax.model.composite import LocateAnything
from la_jax.ops.devices import Devices, describe, find_devices, refuse_forked_child
from la_jax.ops.weights import Params
from la_jax.processing.images import ImageLike, path_of, read_image
from la_jax.processing.tokenizer import Tokenizer
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results
from la_jax.runtime.definition import Definition, Interceptor, refuse_outer_interceptors
from la_jax.runtime.edited import check_edits, edits_of
from la_jax.runtime.engine import Engine, Snapshot, frozen_copy, shared_mesh
from la_jax.runtime.hooks.wiring import Hook
from la_jax.runtime.identity import model_digest
from la_jax.runtime.progress import Progress
from la_jax.runtime.requests import (
    AnswerLike,
    Images,
    Item,
    Requests,
    forced_ids,
    only_image,
    refuse_visual_prompt,
)
from la_jax.runtime.scene import Scene
from la_jax.runtime.scheduler import (
    BackgroundScheduler,
    OnBoxes,
    OnScene,
    ResultOrError,
    Scheduler,
    Tag,
)
from la_jax.runtime.scoring import Score, force_answer
from la_jax.runtime.settings import keep_compiled_programs

if TYPE_CHECKING:
    from la_jax.explain import Explanation

Results = Result | Any  # a list of results for a list of images

_SAMPLES_AT_ONCE = 16


class Locator:
    """Safe to share between threads. `**options` everywhere are the fields of `Options`,
    `ask_many`'s `tile` and `tile_overlap`, and the visual prompt that `ask` describes.

    The methods from `detect` to `gui` give a list of results for a list of images, and take the
    keywords of `Result.filter`.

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
        self._origin: Origin | None = None
        self._background = BackgroundScheduler(self._engine.devices)  # derived Locators share it

    @classmethod
    def load(
        cls,
        model: ModelName = DEFAULT_MODEL,
        mmproj: ModelName | None = None,
        precision: Precision = "tuned",
        *,
        vision_precision: Precision | None = None,
        device: str | jax.Device = "auto",
        revision: str | None = None,
        max_patches: int | None = None,
        max_side: int | None = None,
        base: ModelName | None = None,
        model_class: type[LocateAnything] = LocateAnything,
        interceptors: Sequence[Interceptor] = (),
        ignore_edits: bool = False,
    ) -> "Locator":
        """Open `demo`, a file, a folder or a Hub id, and keep compiled programs on disk.

        A model that was trained or saved with edits is refused without them.
        """
        checkpoint, config, devices = open_model(
            model,
            mmproj,
            precision,
            vision_precision=vision_precision,
            device=device,
            revision=revision,
            max_patches=max_patches,
            max_side=max_side,
            base=base,
        )
        inner_first = interceptors[::-1]  # as a chain of `with_interceptor` has them
        if not ignore_edits:
            check_edits(model, checkpoint, model_class, inner_first)
        keep_compiled_programs()
        params = place(checkpoint, config, devices[0])
        locator = cls(config, params, checkpoint.tokenizer, device=device, model_class=model_class)
        locator = reduce(cls.with_interceptor, interceptors, locator)
        locator.files = checkpoint.files
        locator.origin = Origin(model, mmproj, revision, base).absolute()
        return locator

    def save(
        self, path: ModelName, tensor_type: str | None = None, *, layout: str | None = None
    ) -> None:
        """Write the weights that are in memory, with a record of any edit, as `convert` would.

        With no type, they are written without any rounding.
        """
        from la_jax.conversion import check_target, write_checkpoint

        layout = check_target(Path(path), layout, tensor_type)
        checkpoint = self.checkpoint(with_base=layout == "peft")
        write_checkpoint(checkpoint, Path(path), layout, tensor_type, is_exact=not tensor_type)

    def checkpoint(self, with_base: bool = False) -> Checkpoint:
        """For la_jax's own writers: what is in memory, and perhaps the model it was loaded from."""
        definition = self.definition
        if definition.hooks:
            raise EditError(
                "Hooks are neither saved nor trained with: use the Locator that they were added "
                "to, or write them as an interceptor."
            )
        checkpoint = checkpoint_of(self.config, self._params, self.tokenizer)
        checkpoint = replace(checkpoint, edits=edits_of(definition, checkpoint))
        if with_base and self._origin:
            name, opened = os.fspath(self._origin.model), self._origin.open()
            return checkpoint.over(opened.base or Base(name, opened))
        return checkpoint

    @property
    def definition(self) -> Definition:
        return self._current_engine().definition

    @property
    def origin(self) -> Origin | None:
        """What `load` was given, if `params` are still as that has them."""
        return self._origin if self.files else None

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._origin = origin

    @property
    def devices(self) -> Devices:
        return self._engine.devices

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

    @property
    def hook_patterns(self) -> list[str]:
        return [pattern for pattern, _ in self._engine.definition.hooks.pairs]

    def digest(self, options: Options) -> str:
        """What la_jax's stored runs know this model by."""
        return model_digest(self._current_engine(), self.files, options)

    def encode(self, image: ImageLike | Scene, template: Template = "jinja") -> Scene:
        """Do all the work that depends on the image alone, once for any number of questions."""
        engine, image = self._current_engine(), only_image(image)
        if isinstance(image, Scene):
            return engine.adopt(image, template)
        patches = engine.patches_of(read_image(image), path_of(image))
        return engine.encode(patches, template, engine.devices[0])

    def ask(self, image: Images, prompt: Prompt, **options: Any) -> Result:
        """Put a sentence to the model as it is. The methods below word it for you.

        Of a list of images, `<image-N>` places the Nth, and the answer is about the first. The
        keywords `visual_prompt`, `visual_prompt_box`, `visual_prompt_box_format` and
        `replace_text` show what to find, which the published weights were not trained for.
        `prefix` is how the answer starts.
        """
        return or_raise(next(self.ask_many([(image, prompt)], **options)))

    def sample(
        self, image: Images, prompt: Prompt, n: int, temperature: float = 1.0, **options: Any
    ) -> list[Result]:
        """`n` answers from one encoding and one prefill, drawn a token at a time.

        The guard is off unless you turn it on, so that `score` gives their probabilities.
        """
        check_count("n", n)
        if options.keys() & {"tile", "tile_overlap"} or options.get("mode", "slow") != "slow":
            raise OptionError("sample draws single tokens about a whole image: drop mode and tile.")
        options = {"guard": False, **options, "mode": "slow", "temperature": temperature}
        first = replace(Requests(self._current_engine(), options).make(image, prompt), prefilled=[])
        devices = first.engine.devices
        size = min(n, _SAMPLES_AT_ONCE) if first.engine.is_on_cpu else None
        groups = ((None, [replace(first, index=index)]) for index in range(n))
        return [or_raise(answer) for _, (answer,) in Scheduler(devices, size).in_order(groups)]

    def submit(
        self, image: Images, prompt: Prompt, *, on_boxes: OnBoxes = None, **options: Any
    ) -> Future[Result]:
        """`ask` in the background. Requests from all threads share batches, whatever their options.

        The future can be cancelled at any time, also while it runs. `on_boxes` gets each growing
        result that `stream` would yield.
        """
        return self.submit_all(image, [(prompt, on_boxes)], **options)[0]

    def submit_all(
        self,
        image: Images,
        questions: Sequence[tuple[Prompt, OnBoxes]],
        on_scene: OnScene = None,
        **options: Any,
    ) -> list[Future[Result]]:
        """`submit` for la_jax's server: the questions share the image's encoding."""
        requests = Requests(self._current_engine(), options)
        made = [requests.of_item(n, (image, prompt)) for n, (prompt, _) in enumerate(questions)]
        return [
            self._background.submit(request, on_boxes, on_scene)
            for request, (_, on_boxes) in zip(made, questions, strict=True)
        ]

    def progress(self) -> Progress | None:
        """Of the image that a CPU is encoding now, on any thread."""
        return self._engine.progress.now()

    def stream(self, image: Images, prompt: Prompt, **options: Any) -> Iterator[Result]:
        """`ask`, with the result so far after each box or point. The last one is whole."""
        request = Requests(self._current_engine(), options).make(image, prompt)
        return Scheduler(request.engine.devices).stream(request)

    def ask_many(
        self, pairs: Iterable[Item], batch_size: int | None = None, **options: Any
    ) -> Iterator[ResultOrError]:
        """Answer each (image, prompt) as it arrives, and in order. A bad one yields its error.

        Neighbours with the same image share its encoding. Sampling depends on the seed and on an
        item's index: its place here, or a third element if it has one. With `tile`, which is a
        width and a height, each image is searched in tiles of that size.
        """
        requests = Requests(self._current_engine(), options)
        scheduler = Scheduler(requests.engine.devices, batch_size)
        groups: Iterable[Any] = ((n, [requests.of_item(n, item)]) for n, item in enumerate(pairs))
        if not isinstance(pairs, Collection):  # it may wait, as on a queue or a camera
            groups = polled(groups, ahead=scheduler.most)
        return (answer for _, (answer,) in scheduler.in_order(groups, bool(requests.tiling)))

    def ask_groups(
        self,
        groups: Iterable[tuple[Tag, Sequence[Item]] | None],
        batch_size: int | None = None,
        *,
        repeatable: bool = False,
        **options: Any,
    ) -> Iterator[tuple[Tag, list[ResultOrError]]]:
        """`ask_many` for la_jax's own jobs: each group's tag comes back with its items' answers.

        `groups` is read on this thread, so it must not wait, but give None. A batch's rounding
        depends on what else is in it, so on a CPU `repeatable` groups share none by default.
        """
        requests = Requests(self._current_engine(), options)
        made = (
            None if group is None else (group[0], list(map(requests.of_item, count(), group[1])))
            for group in groups
        )
        one_by_one = repeatable and batch_size is None and requests.engine.is_on_cpu
        scheduler = Scheduler(requests.engine.devices, batch_size)
        return scheduler.in_order(made, bool(requests.tiling), one_by_one)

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
        """How likely the model finds an answer, given as text, token ids or a `Result`.

        With a temperature, it is how likely `sample` is to draw that answer.
        """
        request = Requests.for_one_answer("score", self._current_engine(), options).make(
            image, prompt
        )
        if is_drawn := request.options.temperature > 0:
            request = replace(request, options=replace(request.options, mode="slow"))
        engine = request.engine
        answer_ids, template = forced_ids(engine, answer), request.options.template
        tokens = request.prompt_tokens(first := request.read())
        if isinstance(first, Scene):
            scene = engine.adopt(first, template)
        else:
            scene = engine.encode(first, template, engine.devices[0])
        forcing = force_answer(engine, scene, request.query, answer_ids, request.options, tokens)
        return (
            replace(forcing.score, log_probabilities=forcing.drawn) if is_drawn else forcing.score
        )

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
        requests = Requests.for_one_answer("explain", self._current_engine(), options)
        engine, settings = requests.engine, requests.options
        prompts.check_prompt(prompt)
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
        filters = {name: options[name] for name in vars(Filters()) if name in options}
        options = {name: value for name, value in options.items() if name not in filters}
        Filters(**filters)  # to refuse them before the work
        is_list = isinstance(image, list | tuple)
        images: Any = image if is_list else [image]
        # A stream can be read only once.
        read = (read_image(each) if hasattr(each, "read") else each for each in images)
        alone = (only_image(each, "One prompt with several images is for ask.") for each in read)
        groups = ((None, [(each, query) for query in queries]) for each in alone)
        results = []
        for _, answers in self.ask_groups(groups, **options):
            own = list(map(or_raise, answers))
            result = merge_results(own, classes if own[0].classes else ())
            results.append(result.filter(**filters) if filters else result)
        return results if is_list else results[0]

    def _current_engine(self) -> Engine:
        refuse_forked_child()
        refuse_outer_interceptors()
        self._engine = engine = self._engine.up_to_date(self._params)
        return engine

    def _build(
        self, definition: Definition, params: Params, tokenizer: Tokenizer, devices: Devices
    ) -> None:
        self._params = frozen_copy(params, devices[0])
        self._engine = Engine(definition, self._params, tokenizer, devices, owner=object())

    def _derived(self, definition: Definition, params: Params) -> Self:
        other = copy.copy(self)
        other._build(definition, params, self.tokenizer, self._engine.devices)
        return other
