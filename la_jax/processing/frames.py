"""Files of several images: a video's frames, and a scan's pages."""

import os
from collections.abc import Callable, Iterator

from la_jax import demo
from la_jax.config import check_count
from la_jax.processing.images import Frame, open_pages
from la_jax.processing.video import is_video, read_video


def read_frames(
    path: str | os.PathLike[str], *, every: int = 1, allow_truncated: bool = False
) -> Iterator[Frame]:
    """Each `every`th frame or page, one at a time. An ordinary image has no frame number."""
    check_count("every", every)
    return frames_of(path, lambda number: number % every == 0, allow_truncated)


def frames_of(
    path: str | os.PathLike[str], wanted: Callable[[int], bool], allow_truncated: bool
) -> Iterator[Frame]:
    if is_video(file := demo.resolve(path, demo.SAMPLE)):
        yield from read_video(file, wanted, allow_truncated)
        return
    with open_pages(path, allow_truncated) as pages:
        for page in filter(wanted, range(pages.count)):
            yield Frame(pages.read(page), os.fspath(path), page if pages.count > 1 else None)


def frame_name(name: str, number: int | None) -> str:
    """The name of a page or a frame as a file of its own."""
    return name if number is None else f"{name}-{number:06}.png"
