"""What the figures and the explorer share: colours, and text that stays text."""

import io
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageEnhance

from la_jax.drawing import font_runs
from la_jax.explain import scale

INK, FAINT, RULE = "#1f2328", "#6e7781", "#d0d7de"
MARK = "#19e3ff"  # of boxes: no heat has this colour
_NIGHT = "#0b1230"
GROUND = "#3c4152"  # mid grey, as `backdrop` dims it
PART_COLOURS = {
    "picture": "#f98e09",
    "prompt": "#4c78a8",
    "answer": "#72b7b2",
    "own": "#c5ccd3",
    "sink": "#57606a",
}
STEP_COLOURS = {"block": "#4c78a8", "token": "#f98e09", "verified": "#2f9e6e", "dropped": FAINT}
LINE_COLOURS = ("#4c78a8", "#f98e09", "#2f9e6e", "#d1405a", "#8c62b8", "#8a6a4f", "#57606a")


class Sheet(Figure):
    """A figure that shows in a notebook without pyplot, whose global state stays untouched."""

    def __init__(self, width: float, height: float, layout: str = "constrained") -> None:
        super().__init__((width, height), dpi=100, layout=layout, facecolor="white")  # type: ignore[arg-type]

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", bbox_inches="tight")
        return buffer.getvalue()


def backdrop(image: Image.Image, side: int) -> Image.Image:
    """The image, `side` pixels long, and dimmed so that heat stands out on it."""
    zoom = side / max(image.size)
    size = max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)
    faded = ImageEnhance.Color(image.resize(size, reducing_gap=2)).enhance(0.6)
    return Image.blend(faded, Image.new("RGB", size, _NIGHT), 0.58)


def glow(heat: np.ndarray, size: tuple[int, int], smooth: bool = True) -> Image.Image:
    """A map stretched to `size`, in the colours of the fixed scale."""
    cells = scale.levels(heat).astype(np.float32)
    resampling = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST
    level = np.asarray(Image.fromarray(cells).resize(size, resampling))
    return Image.fromarray(scale.colours(level.clip(0, cells.max())))  # bicubic overshoots


def scale_bar(axes: Axes) -> None:
    """The key to `glow`'s colours."""
    axes.set_facecolor(GROUND)
    axes.imshow(scale.colours(np.linspace(0, 1, 256)[None]), extent=(0, 1, 0, 1), aspect="auto")
    axes.set_xticks(scale.level_of(np.array(list(scale.TICKS))), list(scale.TICKS.values()))
    axes.set(yticks=[], xlabel=scale.CAPTION)
    tidy(axes)
    axes.spines[:].set_visible(False)
    axes.xaxis.label.set(fontsize=8)


def plain(text: str, longest: int = 60) -> dict[str, Any]:
    """Arguments that draw a label as it is: on one line, not as mathematics, in fonts that have
    its characters."""
    words = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    words = words if len(words) <= longest else words[: longest - 1] + "…"
    families = ["DejaVu Sans"]
    if not words.isascii():
        installed = font_manager.get_font_names()
        needed = (font.getname()[0] for _, font in font_runs(words, 12) if hasattr(font, "getname"))
        families += [family for family in needed if family in installed]
    return {"text": words, "parse_math": False, "usetex": False, "fontfamily": families}


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.tick_params(which="both", color=RULE, labelcolor=FAINT, labelsize=8)
    for axis in axes.xaxis, axes.yaxis:
        axis.label.set(color=FAINT, fontsize=9)
