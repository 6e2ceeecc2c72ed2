"""Filling in the templates."""

from collections.abc import Mapping, Sequence
from typing import Any

from la_jax.data.dataset import id_key
from la_jax.evaluation import tables
from la_jax.evaluation.diagnosis.summary import Diagnosis
from la_jax.evaluation.diagnosis.verdicts import ERRORS, judge
from la_jax.evaluation.report import charts
from la_jax.evaluation.report.drawing import Panels, backdrops, labelled
from la_jax.evaluation.report.gallery import Gallery, tally
from la_jax.evaluation.scores import Scores
from la_jax.files.paths import public_name

FAILURES = 200

# The identity keeps its released names.
_WORDS = {"set": "dataset digest", "model": "model digest", "mends_digest": "mended boxes' digest"}


def render_report(
    diagnosis: Diagnosis, metrics: Mapping[str, Any], source: str, citation: Mapping[str, Any]
) -> str:
    dataset = diagnosis.scores.dataset
    identity = dict(metrics["settings"] or {}) | citation.get("identity", {})
    facts = {name: value for name, value in citation.items() if name != "identity" and value}
    return _render(
        "report.html",
        title=f"Evaluation on {dataset.path.name}" if dataset.path else "Evaluation",
        source=source,
        metrics=metrics,
        summary=tables.summary(metrics),
        breakdowns=tables.breakdowns(metrics),
        per_class=tables.per_class(metrics),
        meanings=ERRORS,
        score_lines=charts.score_lines(diagnosis.score_curve),
        curves=charts.precision_curves(diagnosis.scores),
        matrix=charts.matrix(diagnosis.confusion, dataset.classes),
        confused_pairs=charts.confused_pairs(diagnosis.confusion),
        gallery=Gallery(diagnosis),
        failures=metrics["failed"][:FAILURES],
        facts={
            _WORDS.get(name, name): _in_words(value) for name, value in (facts | identity).items()
        },
    )


def render_comparison(
    shown: Sequence[tables.Table],
    notes: Sequence[str],
    changed: Sequence[Mapping[str, Any]],
    first: Scores,
    second: Scores,
) -> str:
    positions = [first.dataset.positions[id_key(change["id"])] for change in changed]
    parts = first.part(positions), second.part(positions)
    panels = list(zip(*(map(Panels.of, judge(p), p.outcomes) for p in parts), strict=True))
    images = backdrops(first.dataset, positions, [one.marks + other.marks for one, other in panels])
    entries = list(zip(changed, images, panels, strict=True))
    return _render(
        "comparison.html", title="Comparison", tables=shown, notes=notes, entries=entries
    )


def _render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"tally": tally, "public_name": public_name, "labelled": labelled}
    html = environment.get_template(template).render(values)
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_in_words(each)}" for name, each in value.items())
    return "; ".join(map(_in_words, value)) if isinstance(value, list) else str(value)
