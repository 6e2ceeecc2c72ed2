"""The last line of a job."""

from collections import Counter
from collections.abc import Iterable

from la_jax.detection.questions import Record

_CLASSES_SHOWN = 8


def summary(records: Iterable[Record], seconds: float) -> str:
    images = failed = cut_short = unanswered = 0
    found: dict[str, Counter[str]] = {"detections": Counter(), "points": Counter()}
    for record in records:
        images, failed = images + 1, failed + ("error" in record)
        cut_short += record.get("stop_reason") == "length"
        unanswered += "unanswered" in record
        for kind, counts in found.items():
            counts.update(each["label"] for each in record.get(kind, ()))
    parts = [counted(images, "image", "images"), _by_class(found["detections"], "box", "boxes")]
    parts += [_by_class(found["points"], "point", "points")] if found["points"] else []
    parts += [f"{cut_short:,} cut short"] if cut_short else []
    parts += [f"{unanswered:,} with an unanswered class"] if unanswered else []
    return f"Done: {', '.join(parts)}, {failed:,} failed, in {seconds:,.1f} s."


def _by_class(counts: Counter[str], one: str, several: str) -> str:
    shown = [f"{count:,} {label[:30]!r}" for label, count in counts.most_common(_CLASSES_SHOWN)]
    listed = f" ({', '.join(shown + ['...'] * (len(counts) > len(shown)))})" if counts else ""
    return counted(counts.total(), one, several) + listed


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
