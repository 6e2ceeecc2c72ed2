"""One page, with nothing to fetch and no scripts: tables, curves and the worst images."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from la_jax.data.dataset import Sample
from la_jax.data.images import find_files, load_image
from la_jax.errors import ImageError
from la_jax.evaluation import tables
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers import coco, paper_records, strict
from la_jax.evaluation.scorers.matching import judge_boxes
from la_jax.evaluation.scores import Scores

WORST_IMAGES = 24
CLASS_CURVES = 24
FAILURES = 200
SIDE = 480  # pixels of an image's longer side, and the units of its drawing

# Each curve's label, its index among the IoU thresholds, and its CSS class.
_LINES = (("IoU 0.5", 0, "loose"), ("0.75", coco.AP75, "middle"), ("0.95", -1, "tight"))


class Drawing(NamedTuple):
    """An image with its marks, in units that make its longer side `SIDE`."""

    width: float
    height: float
    jpeg: str | None  # in base64
    marks: list[tuple[list[float], str, str]]  # a box or a point, its label and its CSS class


class Mistaken(NamedTuple):
    """A sample with mistakes."""

    sample: Sample
    outcome: Outcome
    missed: int
    false: int
    drawing: Drawing

    @property
    def details(self) -> str:
        lines = [text for each in self.outcome.answers for text in (each.question, each.answer)]
        return "\n".join(filter(None, [*(lines or self.sample.labels), self.outcome.error]))[:4000]


def render_report(scores: Scores, metrics: Mapping[str, Any], source: str) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    path = scores.dataset.path
    html = environment.from_string(template).render(
        title=f"Evaluation on {path.name}" if path else "Evaluation",
        source=source,
        metrics=metrics,
        summary=tables.summary(metrics),
        per_class=tables.per_class(metrics),
        curves=_curves(scores),
        lines=_LINES,
        most_curves=CLASS_CURVES,
        worst=_worst(scores),
        failures=metrics["failed"][:FAILURES],
    )
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def _curves(scores: Scores) -> list[tuple[str, np.ndarray]]:
    """Titles and precisions: the mean over the classes, then the weakest classes."""
    curves = {name: c.overall for name, c in scores.curves.items() if c.overall.min() >= 0}
    if not curves:
        return []
    weakest = sorted(curves, key=lambda name: curves[name].mean())[:CLASS_CURVES]
    classes = [(name or "phrases", curves[name]) for name in weakest if len(curves) > 1]
    return [("all", np.mean(list(curves.values()), axis=0)), *classes]


def _worst(scores: Scores) -> list[Mistaken]:
    missed, false = scores.mistakes()
    order = np.argsort(-(missed + false), kind="stable")[:WORST_IMAGES]
    worst = [position for position in order.tolist() if missed[position] + false[position]]
    samples = tuple(scores.dataset.samples[position] for position in worst)
    paths = find_files(replace(scores.dataset, samples=samples))
    return [
        Mistaken(
            sample,
            scores.outcomes[position],
            missed[position],
            false[position],
            _drawing(sample, list(_judged(scores, position)), paths.get(sample.file_name)),
        )
        for position, sample in zip(worst, samples, strict=True)
    ]


def _judged(scores: Scores, position: int) -> Iterator[tuple[Prediction, str]]:
    """A sample's predictions, each with the style of its verdict."""
    sample = scores.dataset.samples[position]
    if sample.task == "gui":
        for prediction in scores.outcomes[position].predictions:
            yield prediction, "right" if paper_records.on_target(sample, prediction) else "false"
    for classes, judge in (
        (scores.box_cells, judge_boxes),
        (scores.point_cells, strict.judge_points),
    ):
        for cell in (cell for cells in classes.values() for cell in cells):
            if cell.sample == position and cell.predictions:
                for prediction, hit, false in zip(cell.predictions, *judge(cell), strict=True):
                    yield prediction, "right" if hit[0] else "false" if false[0] else "ignored"


def _drawing(
    sample: Sample, judged: Sequence[tuple[Prediction, str]], path: Path | None
) -> Drawing:
    marks: list[tuple[Sequence[float], str, str]] = [
        (target.box, f"{label} (crowd)" if target.crowd else label, "truth")
        for label, targets in sample.truth.items()
        for target in targets
    ]
    marks += [(p.place, f"{p.label} {p.confidence:.2f}", style) for p, style in judged]
    try:
        image, size, _ = load_image(sample, path)
    except ImageError:  # the boxes alone still show what went wrong
        extent = np.max([place[-2:] for place, _, _ in marks], axis=0).clip(1) * 1.05
        image, size = None, sample.size or tuple(extent)
    scale = SIDE / max(size)
    scaled = [(np.multiply(place, scale).tolist(), label, style) for place, label, style in marks]
    return Drawing(size[0] * scale, size[1] * scale, _jpeg(image) if image else None, scaled)


def _jpeg(image: Image.Image) -> str:
    image.thumbnail((SIDE * 2, SIDE * 2))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
