"""The paper's way of reading an answer. Unlike `la_jax.result`, it loses boxes with no label."""

import re

from la_jax.prompts import COORDINATE_SCALE

_LARGEST = 10_000

_ENTRY = re.compile(r"<ref>([^<]+)</ref>((?:<box>.*?</box>)+)")
_NUMBER = r"<\s*(\d+(?:\.\d+)?)\s*>\s*"
_POINT = re.compile(rf"<box>\s*{_NUMBER * 2}</box>")
_BOX = re.compile(rf"<box>\s*{_NUMBER * 4}</box>")


def parse_like_paper(answer: str, width: int, height: int) -> dict[str, list[tuple[float, ...]]]:
    """Each label's points and boxes, in pixels."""
    found: dict[str, list[tuple[float, ...]]] = {}
    for label, groups in _ENTRY.findall(answer):
        for digits in (*_POINT.findall(groups), *_BOX.findall(groups)):
            values = [float(number) for number in digits]
            if max(values) <= _LARGEST:
                xs, ys = _pixels(values[::2], width), _pixels(values[1::2], height)
                place = tuple(value for corner in zip(xs, ys, strict=True) for value in corner)
                found.setdefault(label, []).append(place)
    return found


def _pixels(values: list[float], side: int) -> list[float]:
    return sorted(min(value * side / COORDINATE_SCALE, side - 1.0) for value in values)
