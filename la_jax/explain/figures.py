"""What the figures and the explorer share: the colour scale, maps over an image, and a style.

All maps have one scale: each cell as a multiple of an even share of the map. It is never stretched
to a map's own peak, which would make the largest bump in noise look like a finding. It is
logarithmic, so that both a large object and a small one show.

matplotlib is optional and slow to import, so it is imported only in the functions that draw.
"""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from la_jax.drawing import font_runs
from la_jax.errors import LaJaxError, install_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:
    Axes = Figure = Any

TOP = 32
TICKS = {0: "0", 1: "even", 4: "4×", 16: "16×", TOP: f"{TOP}×"}
CAPTION = "a cell's share of the map, against an even share"
PERCENT = "{x:.0%}"  # a format for ticks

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


def level_of(multiple: np.ndarray | float) -> np.ndarray:
    """The place on the scale, from 0 to 1."""
    return np.log1p(np.clip(multiple, 0, TOP)) / np.log1p(TOP)


def levels(heat: np.ndarray) -> np.ndarray:
    return level_of(heat / (heat.mean() or 1))


def colours(level: np.ndarray) -> np.ndarray:
    """RGBA bytes: clear at 0, a faint wash at an even share, and bright at the top."""
    from matplotlib import colormaps

    rgba = colormaps["plasma"](0.25 + 0.75 * level, bytes=True)
    rgba[..., 3] = 235 * np.minimum(1.3 * level, 1)
    return rgba


def peak(heat: np.ndarray) -> str:
    """The largest cell in words, since it may lie beyond the top of the scale."""
    if not heat.any():
        return "the map is empty"
    return f"peak {heat.max() / heat.sum():.1%}, {heat.max() / heat.mean():.1f}× even"


def backdrop(image: Image.Image, side: int) -> Image.Image:
    """The image, `side` pixels long, and dimmed so that heat stands out on it."""
    zoom = side / max(image.size)
    size = max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)
    faded = ImageEnhance.Color(image.resize(size, reducing_gap=2)).enhance(0.6)
    return Image.blend(faded, Image.new("RGB", size, _NIGHT), 0.58)


def glow(heat: np.ndarray, size: tuple[int, int], smooth: bool = True) -> Image.Image:
    """A map stretched to `size`, in the colours of the fixed scale."""
    cells = levels(heat).astype(np.float32)
    resampling = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST
    level = np.asarray(Image.fromarray(cells).resize(size, resampling))
    return Image.fromarray(colours(level.clip(0, cells.max())))  # bicubic overshoots


class Panel(NamedTuple):
    title: str
    heat: np.ndarray
    place: np.ndarray | None  # a box or a point to mark, in pixels
    shares: Mapping[str, float] | None = None


def overlays(
    image: Image.Image, panels: Sequence[Panel], across: int = 4, note: str = ""
) -> Figure:
    """Maps over the image, drawn in its own pixels."""
    require("matplotlib")
    down = math.ceil(len(panels) / across)
    across = math.ceil(len(panels) / down)
    width, height = _fitted(image, min(10.5 / across, 4.2))
    has_shares = panels[0].shares is not None
    size = across * (max(width, 1.9) + 0.1), down * (height + 0.5 + 0.35 * has_shares)
    figure = _sheet_with_key(max(size[0], 4.6), size[1] + 0.3 * bool(note), has_shares)
    dimmed = backdrop(image, round(200 * max(width, height)))
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number)
        extent = (0, image.width, image.height, 0)
        axes.imshow(dimmed, extent=extent)
        axes.imshow(glow(panel.heat, dimmed.size), extent=extent)
        _mark(axes, [panel.place], 1.6)
        tidy(axes, panel.title, int(11 * max(width, 1.9)))
        axes.set_axis_off()
        lines, drop = [peak(panel.heat)], 0.05
        if panel.shares is not None:
            _share_bar(axes.inset_axes((0, -0.15 / height, 1, 0.1 / height)), panel.shares)
            lines.insert(0, f"{panel.shares['picture']:.0%} of attention on image")
            drop = 0.2
        caption: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": 8, "color": INK}
        axes.text(0.5, -drop / height, "\n".join(lines), transform=axes.transAxes, **caption)
    if note:
        figure.suptitle(note, fontsize=9, color=FAINT)
    return figure


def head_grid(image: Image.Image, maps: np.ndarray, place: np.ndarray | None, title: str) -> Figure:
    """One mosaic, since the real model's 576 axes would take a minute to draw."""
    require("matplotlib")
    layers, heads, down, across = maps.shape
    inches = _fitted(image, min(9.6 / heads, 1.4))
    width, height = max(round(100 * inches[0]), across), max(round(100 * inches[1]), down)
    dimmed = backdrop(image, 400).resize((width, height)).convert("RGBA")
    shares = maps.sum(axis=(2, 3))
    bar = 0 if np.allclose(shares, 1, atol=1e-3) else 4  # the tower sees nothing but the image
    step = np.array([width + 4, height + bar + 6])
    mosaic = Image.new("RGBA", (heads * step[0], layers * step[1]), "white")
    places = []
    for layer, head in np.ndindex(layers, heads):
        x, y = corner = (step * (head, layer)).tolist()
        heat = glow(maps[layer, head], dimmed.size, smooth=False)
        mosaic.paste(Image.alpha_composite(dimmed, heat), (x, y))
        for colour, share in (RULE, 1), (PART_COLOURS["picture"], shares[layer, head]):
            top = y + height + 1
            mosaic.paste(colour, (x, top, x + round(width * float(share)), top + bar))
        if place is not None:
            places.append(place.reshape(-1, 2) / image.size * dimmed.size + corner)

    figure = _sheet_with_key(max(mosaic.width / 100, 4) + 0.7, mosaic.height / 100 + 1, False)
    axes = figure.add_subplot()
    axes.imshow(mosaic, extent=(0, mosaic.width, mosaic.height, 0))
    _mark(axes, places, 0.7)
    tidy(axes, title)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_xticks(np.arange(heads) * step[0] + width / 2, map(str, range(heads)))
    axes.set_yticks(np.arange(layers) * step[1] + height / 2, map(str, range(layers)))
    axes.set(xlabel="head" + " (the bar is the image's share of its attention)" * bool(bar))
    axes.set(ylabel="layer")
    return figure


def _sheet_with_key(width: float, height: float, has_shares: bool) -> Figure:
    """A figure whose foot holds the colour scale, and the key to the bars of shares."""
    from matplotlib.axes import Axes
    from matplotlib.patches import Patch

    foot = 0.6 + 0.3 * has_shares
    height += foot
    figure = sheet(width, height)
    figure.set_layout_engine("constrained", rect=(0, foot / height, 1, 1 - foot / height))
    # Not among `figure.axes`, which callers take for the panels.
    bar = Axes(figure, (0.5 - 1.6 / width, 0.42 / height, 3.2 / width, 0.1 / height))
    bar.set_facecolor(GROUND)
    bar.imshow(colours(np.linspace(0, 1, 256)[None]), extent=(0, 1, 0, 1), aspect="auto")
    bar.set_xticks(level_of(np.array(list(TICKS))), list(TICKS.values()))
    bar.set(yticks=[], xlabel=CAPTION)
    tidy(bar)
    bar.spines[:].set_visible(False)
    bar.xaxis.label.set(fontsize=8)
    figure.add_artist(bar)
    if has_shares:
        keys = [Patch(color=colour) for colour in ("none", *PART_COLOURS.values())]
        names = ["attention to:", *(part.replace("picture", "image") for part in PART_COLOURS)]
        style: dict[str, Any] = {"handlelength": 0.9, "handletextpad": 0.4, "columnspacing": 1}
        style |= {"loc": "center", "bbox_to_anchor": (0.5, 0.72 / height)}
        figure.legend(keys, names, ncols=6, fontsize=8, frameon=False, **style)
    return figure


def _fitted(image: Image.Image, side: float) -> tuple[float, float]:
    """Inches for an image that is `side` wide, unless that makes it much taller."""
    scale = min(side / image.width, 1.2 * side / image.height)
    return image.width * scale, max(image.height * scale, 0.05)


def _mark(axes: Axes, places: Sequence[np.ndarray | None], line: float) -> None:
    from matplotlib.collections import PolyCollection

    corners = [place.reshape(-1, 2) for place in places if place is not None]
    boxes = [[a, (b[0], a[1]), b, (a[0], b[1])] for a, b in (c for c in corners if len(c) == 2)]
    outlines = PolyCollection(boxes, facecolors="none", edgecolors=MARK, linewidths=line)
    axes.add_collection(outlines, autolim=False)
    if points := [corner[0] for corner in corners if len(corner) == 1]:
        style: dict[str, Any] = {"mfc": MARK, "mec": INK, "markersize": 4.5 * line, "mew": line / 2}
        axes.plot(*np.transpose(points), "o", scalex=False, scaley=False, **style)


def _share_bar(axes: Axes, shares: Mapping[str, float]) -> None:
    sizes = np.array(list(shares.values()))
    axes.barh(0, sizes, 1, left=sizes.cumsum() - sizes, color=[PART_COLOURS[p] for p in shares])
    axes.set(xlim=(0, 1), ylim=(-0.5, 0.5))
    axes.set_axis_off()


def require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        remedy = install_extra("notebooks")
        raise LaJaxError(f"This view needs {' and '.join(missing)}: {remedy}.")


def sheet(width: float, height: float, title: str = "") -> Figure:
    """A figure that shows in a notebook without pyplot, whose global state stays untouched."""
    require("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=100, layout="constrained", facecolor="white")
    figure._repr_png_ = partial(_as_png, figure)  # type: ignore[attr-defined]
    if title:
        figure.suptitle("", fontsize=10, color=INK).set(**plain(title))
    return figure


def _as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", bbox_inches="tight")
    return buffer.getvalue()


def tidy(axes: Axes, title: str = "", longest: int = 60, pad: float = 6) -> None:
    if title:
        axes.set_title("", fontsize=10, color=INK, pad=pad).set(**plain(title, longest))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.tick_params(which="both", color=RULE, labelcolor=FAINT, labelsize=8)
    for axis in axes.xaxis, axes.yaxis:
        axis.label.set(color=FAINT, fontsize=9)


def line_style(number: int) -> dict[str, Any]:
    """Hollow markers of several shapes, so that lines which coincide all show."""
    colour, marker = LINE_COLOURS[number % len(LINE_COLOURS)], "osD^v"[number % 5]
    return {"color": colour, "marker": marker, "markersize": 5, "markerfacecolor": "none"}


def legend(axes: Axes, names: Iterable[str], owner: Any = None, **placing: Any) -> None:
    """For its lines. `owner` is the figure, for a legend that stands outside all axes."""
    blank = ["-"] * len(axes.lines)  # matplotlib would leave out a name that begins with "_"
    key = (owner or axes).legend(axes.lines, blank, frameon=False, fontsize=9, **placing)
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(**plain(name, 60 if owner else 28))


def write(axes: Axes, x: float, y: float, text: str, longest: int = 60, **style: Any) -> None:
    axes.text(x, y, "", va="center", color=INK).set(**plain(text, longest), **style)


def plain(text: str, longest: int = 60) -> dict[str, Any]:
    """Arguments that draw a label as it is: on one line, not as mathematics, in fonts that have
    its characters."""
    from matplotlib import font_manager

    words = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    words = words if len(words) <= longest else words[: longest - 1] + "…"
    families = ["DejaVu Sans"]
    if not words.isascii():
        installed = font_manager.get_font_names()
        needed = (font.getname()[0] for _, font in font_runs(words, 12) if hasattr(font, "getname"))
        families += [family for family in needed if family in installed]
    return {"text": words, "parse_math": False, "usetex": False, "fontfamily": families}
