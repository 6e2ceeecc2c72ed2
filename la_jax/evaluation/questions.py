"""What the model is asked about each sample, in our way or in the paper's."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from la_jax import prompts
from la_jax.config import Options, check_choice, check_count
from la_jax.data.dataset import CLASS_TASKS, Dataset, Sample
from la_jax.errors import OptionError
from la_jax.processing.tiles import Tiling

AskFor = Literal["all", "checked", "present"]
Protocol = Literal["default", "paper"]

_PAPER_SAMPLING: dict[str, Any] = {
    "guard": False,
    "temperature": 0.7,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
}
_POINTED_BY_CLASS = ("coco", "lvis_fullval", "visdrone")


class SampleQuestion(NamedTuple):
    prompt: prompts.Query
    labels: tuple[str, ...]  # those of the sample's that it asks for
    names_answer: bool = False  # all that it finds has its one label, whatever the answer says


@dataclass(frozen=True)
class Settings:
    """All that decides a run's answers, but for the model and the dataset."""

    protocol: Protocol = "default"
    ask_for: AskFor = "present"
    classes_per_query: int | None = None  # None asks for all at once
    options: Options = field(default_factory=Options)
    tiling: Tiling | None = None

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, get_args(Protocol))
        check_choice("ask_for", self.ask_for, get_args(AskFor))
        if self.classes_per_query is not None:
            check_count("classes_per_query", self.classes_per_query)

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        protocol: Protocol = "default",
        ask_for: AskFor | None = None,
        classes_per_query: int | None = None,
        tile: int | tuple[int, int] | None = None,
        tile_overlap: float | None = None,
        **options: Any,
    ) -> "Settings":
        """The protocol's settings for this dataset, overridden by those given."""
        ask_for = ask_for or ("present" if protocol == "paper" else _as_a_detector(dataset))
        if ask_for == "all" and not dataset.classes:
            raise OptionError(
                "This dataset has phrases, and no list of classes: leave out --ask-for."
            )
        if protocol == "paper":
            short = dataset.layout in ("coco", "lvis") or all(
                s.task == "gui" or s.from_coco for s in dataset.samples
            )
            options = _PAPER_SAMPLING | {"max_new_tokens": 4096 if short else 8192} | options
        return cls(
            protocol, ask_for, classes_per_query, Options.of(options), Tiling.of(tile, tile_overlap)
        )

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("protocol", "ask_for", "classes_per_query")}
        return own | {k: v for k, v in self.keywords().items() if k != "logits_processor"}

    def keywords(self) -> dict[str, Any]:
        """For `Locator.ask_many`."""
        tiles = self.tiling and {
            "tile": list(self.tiling.size),
            "tile_overlap": self.tiling.overlap,
        }
        processor = self.options.logits_processor
        own = {"logits_processor": processor} if processor else {}
        return self.options.plain() | own | (tiles or {})

    def departures(self, dataset: Dataset) -> list[str]:
        """The settings that are not the paper's. It sets no seed, so any will do."""
        paper = Settings.choose(dataset, "paper", seed=self.options.seed).to_dict()
        return [name for name, value in self.to_dict().items() if value != paper.get(name)]


def _as_a_detector(dataset: Dataset) -> AskFor:
    """Every class on which the annotations can judge the model. LVIS checks a few per image."""
    if dataset.layout == "lvis" or any(s.dataset_name.lower() == "lvis" for s in dataset.samples):
        return "checked"
    return "all" if dataset.classes else "present"


def labels_asked(dataset: Dataset, sample: Sample, ask_for: AskFor) -> tuple[str, ...]:
    if sample.task not in CLASS_TASKS or ask_for == "present":
        return sample.labels
    if ask_for == "all":
        return dataset.classes
    # In an order that does not tell which are there.
    return tuple(sorted({*sample.labels, *sample.absent}))


def questions(
    dataset: Dataset, sample: Sample, settings: Settings | None = None
) -> list[SampleQuestion]:
    """Empty if there is nothing to ask for."""
    settings = settings or Settings()
    paper = settings.protocol == "paper"
    labels = labels_asked(dataset, sample, settings.ask_for)
    whole = dataset.layout in ("coco", "lvis") or sample.task == "gui" or sample.from_coco
    if paper and not whole:
        pieces = (piece.strip() for label in labels for piece in label.split(","))
        labels = tuple(dict.fromkeys(filter(None, pieces)))
    if not labels:
        return []
    if sample.task == "point" and (not paper or sample.dataset_name.lower() in _POINTED_BY_CLASS):
        return [
            SampleQuestion(prompts.point(label), (label,), names_answer=True) for label in labels
        ]
    if sample.task in ("detect", "phrases"):
        step = settings.classes_per_query or len(labels)
        groups = [labels[start : start + step] for start in range(0, len(labels), step)]
        queries = (prompts.detect(map(dataset.in_words, group)) for group in groups)
        return [
            SampleQuestion(replace(query, asks_again=not paper), group)
            for query, group in zip(queries, groups, strict=True)
        ]
    return [SampleQuestion(_prompt(dataset, sample, labels, paper), labels)]


def _prompt(
    dataset: Dataset, sample: Sample, labels: tuple[str, ...], paper: bool
) -> prompts.Query:
    phrase = ", ".join(labels)
    if sample.task == "text":
        # The paper's script really appends the words to find.
        sentence = prompts.read_text()
        return prompts.Query((f"{sentence}{phrase}.",)) if paper else sentence
    if sample.task != "refer":
        return prompts.point(phrase)
    if dataset.layout == "mdetr" or sample.dataset_name.lower().startswith("refcoco"):
        return prompts.ground_one(phrase)
    if not paper:
        return prompts.ground(phrase)
    return prompts.detect(phrase if sample.dataset_name.lower() == "humanref" else labels)
