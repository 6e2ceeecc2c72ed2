"""One page, with nothing to fetch and no scripts: tables, curves and the worst pictures."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from la_jax.data.dataset import Sample
from la_jax.data.images import find_files, load_image
from la_jax.errors import ImageError
from la_jax.evaluation import tables
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers import coco, paper_records, strict
from la_jax.evaluation.scorers.matching import judge_boxes
from la_jax.evaluation.scores import Scores

WORST_PICTURES = 24
CLASS_CURVES = 24
FAILURES = 200
SIDE = 480  # pixels of a picture's longer side, and the units of its drawing

_LINES = (("IoU 0.5", 0, "loose"), ("0.75", coco.AP75, "middle"), ("0.95", -1, "tight"))


def render_report(scores: Scores, metrics: Mapping[str, Any], source: str) -> str:
    path = scores.dataset.path
    summary = [table.as_html() for table in tables.summary(metrics)]
    wide = int("coco" in metrics)  # that table comes first, and needs a row to itself
    sections = {
        "Read this first": _list(metrics["notes"]),
        "Figures": _row(summary[:wide]) + _row(summary[wide:]),
        "Precision against recall": _curves(scores),
        "Worst pictures": _worst(scores),
        "Per class": _row([tables.per_class(metrics).as_html()] if metrics["classes"] else []),
        "Not answered": _list([f"{f['id']}: {f['error']}" for f in metrics["failed"][:FAILURES]]),
        "Settings": _list(
            [f"{key}: {value}" for key, value in (metrics["settings"] or {}).items()]
        ),
    }
    page = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    html = page.substitute(
        title=escape(f"Evaluation on {path.name}" if path else "Evaluation"),
        source=escape(source),
        body="\n".join(f"<h2>{title}</h2>\n{body}" for title, body in sections.items() if body),
    )
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>" if items else ""


def _row(parts: Sequence[str], kind: str = "tables") -> str:
    return f'<div class="{kind}">{"".join(parts)}</div>' if parts else ""


def _curves(scores: Scores) -> str:
    curves = {name: c.overall for name, c in scores.curves.items() if c.overall.min() >= 0}
    if not curves:
        return ""
    plots = [_plot("all", np.mean(list(curves.values()), axis=0))]
    if len(curves) > 1:
        weakest = sorted(curves, key=lambda name: curves[name].mean())[:CLASS_CURVES]
        plots += [_plot(name or "phrases", curves[name]) for name in weakest]
    key = " ".join(f'<b class="{style}">{label}</b>' for label, _, style in _LINES)
    order = f"The mean over the classes, then the weakest {CLASS_CURVES} at most. "
    return f"<p>{order * (len(curves) > 1)}{key}</p>{_row(plots, 'plots')}"


def _plot(title: str, precision: np.ndarray) -> str:
    parts = []
    for tick in (0, 25, 50, 75, 100):
        parts.append(f'<path class="grid" d="M{tick} 0V100M0 {tick}H100"/>')
        if tick % 50 == 0:
            parts.append(f'<text x="{tick}" y="108" text-anchor="middle">{tick / 100:g}</text>')
            parts.append(f'<text x="-3" y="{102 - tick}" text-anchor="end">{tick / 100:g}</text>')
    parts.append('<text x="50" y="116" text-anchor="middle">recall</text>')
    parts.append(
        '<text transform="rotate(-90)" x="-50" y="-14" text-anchor="middle">precision</text>'
    )
    for _, level, style in _LINES:
        points = " ".join(f"{x},{100 - 100 * y:.1f}" for x, y in enumerate(precision[level]))
        parts.append(f'<polyline class="{style}" points="{points}"/>')
    caption = f"<b>{escape(title)}</b> AP&nbsp;{precision.mean():.3f}"
    svg = f'<svg viewBox="-20 -4 125 123" role="img">{"".join(parts)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"


def _worst(scores: Scores) -> str:
    missed, false = scores.mistakes()
    order = np.argsort(-(missed + false), kind="stable")[:WORST_PICTURES]
    worst = [position for position in order.tolist() if missed[position] + false[position]]
    if not worst:
        return "<p>No picture has a mistake at IoU 0.5.</p>"
    samples = tuple(scores.dataset.samples[position] for position in worst)
    paths = find_files(replace(scores.dataset, samples=samples))
    figures = []
    for position, sample in zip(worst, samples, strict=True):
        outcome = scores.outcomes[position]
        drawing = _drawing(sample, list(_judged(scores, position)), paths.get(sample.file_name))
        counts = f"{missed[position]} missed, {false[position]} false"
        caption = f"<b>{escape(sample.file_name)}</b> (id {escape(str(sample.id))}): {counts}"
        details = _details(sample, outcome)
        figures.append(f"<figure>{drawing}<figcaption>{caption}{details}</figcaption></figure>")
    key = '<b class="truth">annotated</b> <b class="right">right</b> <b class="false">false</b>'
    key += ' <b class="ignored">ignored</b>'
    rule = "By strict mistakes at IoU 0.5. A repeated box is false, and may hide the right one."
    return f"<p>{rule} {key}</p>{_row(figures, 'pictures')}"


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


def _details(sample: Sample, outcome: Outcome) -> str:
    lines = [text for answer in outcome.answers for text in (answer.question, answer.answer)]
    text = "\n".join(filter(None, [*(lines or sample.labels), outcome.error]))[:4000]
    title = "Asked and answered" if lines else "Labels"
    return f"<details><summary>{title}</summary><pre>{escape(text)}</pre></details>"


def _drawing(sample: Sample, judged: Sequence[tuple[Prediction, str]], path: Path | None) -> str:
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
    width, height = (f"{side * scale:.1f}" for side in size)
    parts = []
    if image:
        image.thumbnail((SIDE * 2, SIDE * 2))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=85, subsampling=0)
        parts.append(
            f'<image width="{width}" height="{height}" preserveAspectRatio="none" '
            f'href="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"/>'
        )
    for place, label, style in marks:
        parts.append(_mark(np.multiply(place, scale), label, style, size[0] * scale))
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(parts)}</svg>'


def _mark(place: np.ndarray, label: str, style: str, width: float) -> str:
    x1, y1, x2, y2 = *place[:2], *place[-2:]
    shape = f'<path d="M{x1:.1f} {y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}Z"/>'
    if len(place) == 2:
        shape = f'<circle cx="{x1:.1f}" cy="{y1:.1f}" r="6"/>'
    # Truth is named at the bottom and predictions at the top, so that a match hides neither.
    y = y2 - 4 if style == "truth" else max(y1 - 5, 13)
    anchor = f'x="{x1 + 2:.1f}"' if x1 < width - x2 else f'x="{x2 - 2:.1f}" text-anchor="end"'
    text = f'<text {anchor} y="{y:.1f}">{escape(label[:60])}</text>'
    return f'<g class="{style}"><title>{escape(label)}</title>{shape}{text}</g>'
