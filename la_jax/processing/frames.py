"""Files of several images: reading and writing video through PyAV, and a scan's pages."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from la_jax import demo
from la_jax.config import check_count
from la_jax.errors import ImageError, OutputError, install_extra
from la_jax.processing.images import Frame, open_pages

log = logging.getLogger(__name__)


SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv"),
)
WRITTEN_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")

_TICK = Fraction(1, 60_000)  # seconds


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(SUFFIXES)


def read_video(path: Path, wanted: Callable[[int], bool], allow_truncated: bool) -> Iterator[Frame]:
    """The frames whose numbers are wanted, turned upright. Raises `ImageError` where it breaks."""
    with _opened(path) as (container, stream):
        rate, start, seconds, number = _rate(stream), None, 0.0, -1
        try:
            for number, frame in enumerate(container.decode(stream)):
                time = number / rate if frame.time is None else frame.time
                start = time if start is None else start
                seconds = round(float(time - start), 6)
                if wanted(number):
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    yield Frame(image, str(path), number, seconds)
        except _av(path).FFmpegError as error:
            if not allow_truncated:
                raise ImageError(
                    f"{path} is damaged after {number + 1} frames ({error.strerror}): copy it "
                    "again, or accept those with --allow-truncated."
                ) from error
        if number < 0:
            raise ImageError(f"{path} has no frames: give a video that plays.")
        # Most containers just stop where the file does. What they state is only roughly true.
        stated = max(float(stream.frames / rate), (container.duration or 0) / 1e6)
        if seconds + 2 / rate < 0.9 * stated:
            cause = f"{path} ends after {seconds:.1f} of its {stated:.1f} seconds"
            if not allow_truncated:
                raise ImageError(f"{cause}: copy it again, or accept that with --allow-truncated.")
            log.warning("%s.", cause)


def frame_count(path: Path) -> int:
    """As the file states it, or 0 if it does not."""
    with contextlib.suppress(ImageError), _opened(path) as (_, stream):
        return stream.frames
    return 0


def write_video(path: Path, frames: Iterable[Frame], source: Path, every: int) -> None:
    """Write every Nth frame of `source`, each at its own time, without sound."""
    av = _av(source)
    with _opened(source) as (_, original):
        rate = _rate(original) / every
    codec = "libvpx-vp9" if path.suffix.lower() == ".webm" else "h264"
    try:
        with av.open(str(path), "w") as container:
            stream, last = None, -1
            for frame in frames:
                if stream is None:
                    stream = container.add_stream(codec, rate.limit_denominator(1001))
                    # Players expect colour at half resolution, which needs even sides.
                    stream.width, stream.height = (side + side % 2 for side in frame.image.size)
                    stream.pix_fmt, stream.codec_context.time_base = "yuv420p", _TICK
                encoded = av.VideoFrame.from_image(frame.image)
                encoded.pts = last = max(round((frame.time or 0) / _TICK), last + 1)
                encoded.time_base = _TICK
                container.mux(stream.encode(encoded))
            if stream is not None:
                container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OutputError(f"Cannot write {path.name} ({error.strerror}): use .mp4.") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = _av(path)
    try:
        # With no protocols, or a playlist in disguise could make FFmpeg fetch from the web.
        with (
            path.open("rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.video:
                raise ImageError(f"{path} has no video in it: give one that plays.")
            yield container, container.streams.best("video")
    except (av.FFmpegError, OSError) as error:
        cause = error.strerror or error
        raise ImageError(f"Cannot read the video {path} ({cause}): give one that plays.") from error


def _rate(stream: Any) -> Fraction:
    return Fraction(stream.average_rate or stream.guessed_rate or 25)


def _av(path: Path) -> Any:
    try:
        import av
    except ImportError as error:
        raise ImageError(f"{path} is a video: {install_extra('video')}.") from error
    return av


def read_frames(
    path: str | os.PathLike[str], *, every: int = 1, allow_truncated: bool = False
) -> Iterator[Frame]:
    """Each `every`th frame or page, one at a time. An ordinary image has no frame number."""
    check_count("every", every)
    return frames_of(path, lambda number: number % every == 0, allow_truncated)


def frames_of(
    path: str | os.PathLike[str], wanted: Callable[[int], bool], allow_truncated: bool
) -> Iterator[Frame]:
    if is_video(path):
        yield from read_video(demo.resolve(path, demo.SAMPLE), wanted, allow_truncated)
        return
    with open_pages(path, allow_truncated) as pages:
        for page in filter(wanted, range(pages.count)):
            yield Frame(pages.read(page), os.fspath(path), page if pages.count > 1 else None)


def frame_name(name: str, number: int | None) -> str:
    """The name of a page or a frame as a file of its own."""
    return name if number is None else f"{name}-{number:06}.png"
