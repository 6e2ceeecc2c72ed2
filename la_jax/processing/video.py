"""Video through FFmpeg: each frame as a player shows it, and drawn frames as a new video."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from la_jax.errors import ImageError, OutputError, install_extra
from la_jax.processing.images import MAX_PIXELS, Frame, format_of

log = logging.getLogger(__name__)

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv"),
    *(".flv", ".3gp", ".ogv", ".asf", ".mxf", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
)
WRITTEN_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")

_TICK = Fraction(1, 60_000)  # seconds
_LIMIT = {"max_pixels": str(MAX_PIXELS)}
_NO_VIDEO = re.compile(r"tty|x?bin|adf|idf|image2|(?!jpeg).*_pipe")  # text art and single images
_STATE_LENGTH = re.compile("matroska|mov|avi|asf|flv|mxf")  # for others FFmpeg only guesses it
_JUMP = 10  # seconds, beyond which a broadcast stream's clock has been set anew
# FFmpeg's numbers for colours.
_BT709, _UNSPECIFIED, _LIMITED = 1, 2, 1
_HDR_TRANSFERS, _WIDE_PRIMARIES = (16, 18), (9, 11, 12)


def has_video_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(SUFFIXES)


def is_video(path: Path) -> bool:
    """By its suffix, or else by FFmpeg's word on a file that is no ordinary image."""
    if has_video_suffix(path):
        return True
    if not os.path.isfile(path) or (kind := format_of(path)) not in (None, "JPEG"):  # noqa: PTH113
        return False
    if (kind and path.suffix.lower() in (".jpg", ".jpeg")) or not find_spec("av"):
        return False
    with contextlib.suppress(ImageError), _opened(path) as (container, stream):
        if (
            _NO_VIDEO.fullmatch(container.format.name)
            or stream.disposition.attached_pic in stream.disposition
        ):
            return False
        # A photo may have a preview and a gain map after it, and is no stream of JPEGs for that.
        packets = (packet for packet in container.demux(stream) if packet.size)
        return not kind or len(list(itertools.islice(packets, 4))) == 4
    return False


def read_video(path: Path, wanted: Callable[[int], bool], allow_truncated: bool) -> Iterator[Frame]:
    """The frames whose numbers are wanted. A damaged one is named, and keeps its number."""
    with _opened(path) as (container, stream):
        decoder, show, clock = (
            _Decoder(container, stream),
            _Display(stream),
            _Clock(container, stream),
        )
        number, damaged = -1, list[int]()
        for frame in decoder.frames():
            # A decoder gives frames some time after their packets, so the gap tells which are lost.
            steps = clock.advance(frame, decoder.lost)
            missing = steps - 1 if decoder.lost else 0
            damaged += range(number + 1, number + 1 + min(missing, 1000))
            number, decoder.lost = number + 1 + missing, max(decoder.lost - missing, 0)
            if frame.is_corrupt:
                damaged.append(number)
            elif wanted(number):
                yield Frame(show(frame), str(path), number, round(clock.seconds, 6))
        if number + 1 == len(damaged):
            raise ImageError(
                f"{path} has no frame that can be read, or its frames have over "
                f"{MAX_PIXELS // 10**6} million pixels: give a video that plays, or shrink it."
            )
        if stated := decoder.length_if_cut(path):
            cause = f"{path} ends after {clock.seconds:.1f} of its {stated:.1f} seconds"
        elif decoder.has_broken_off:
            cause = f"{path} is damaged after {number + 1} frames"
        else:
            cause, damaged = "", [*damaged, *range(number + 1, number + 1 + decoder.lost)]
        if damaged:
            named = ", ".join(map(str, damaged[:10])) + ", ..." * (len(damaged) > 10)
            log.warning(
                "%s has %d damaged frames, which are left out: %s.", path, len(damaged), named
            )
        if cause and not allow_truncated:
            raise ImageError(f"{cause}: copy it again, or accept that with --allow-truncated.")
        if cause:
            log.warning("%s.", cause)


class _Decoder:
    """Goes on after a packet that it cannot decode, and notes how far the file reaches."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self.lost, self.has_broken_off = 0, False  # packets that have not been accounted for
        self._packets, self._end = 0, 0.0
        stream.codec_context.options = _LIMIT

    def frames(self) -> Iterator[Any]:
        import av

        try:
            for packet in self._container.demux():  # the sound too, which may last longer
                if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                    seconds = float((packet.duration or 0) * packet.time_base)
                    self._end = max(self._end, float(start * packet.time_base) + seconds)
                if packet.stream.index == self._stream.index:
                    self._packets += bool(packet.size)
                    try:
                        yield from packet.decode()
                    except av.FFmpegError:
                        self.lost += 1
        except av.FFmpegError:
            self.has_broken_off = True

    def length_if_cut(self, path: Path) -> float:
        """The seconds that it states, if it ends before them. Otherwise 0."""
        name, stream, frame = self._container.format.name, self._stream, 1 / _rate(self._stream)
        stated = (
            float(stream.frames * frame) if name == "avi" else (self._container.duration or 0) / 1e6
        )
        if name.startswith("mov"):
            size, entries = path.stat().st_size, stream.index_entries
            return stated * any(entry.pos + entry.size > size for entry in entries[-16:])
        slack = frame / 2 if _lacks_bytes(path) else max(3 * frame, stated / 10)
        return stated * bool(_STATE_LENGTH.match(name) and self._end + slack < stated)


def _lacks_bytes(path: Path) -> bool:
    """Matroska and AVI start with their own size."""
    with path.open("rb") as file:
        head, size = file.read(128), path.stat().st_size
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") + 8 > size
    segment = re.search(rb"\x18\x53\x80\x67\x01(?!\xff{7})(.{7})", head, re.DOTALL)
    return bool(segment and segment.end() + int.from_bytes(segment[1]) > size)


class _Clock:
    """Seconds from the first frame. It never goes back, as the clocks in joined recordings do."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._format, self._usual = container.format.name, float(1 / _rate(stream))
        self.seconds, self._length = 0.0, 0.0
        self._last: Fraction | None = None

    def advance(self, frame: Any, lost: int) -> int:
        """Give how many frames' time has passed. Without a clock, `lost` frames are assumed."""
        stamp = frame.dts if self._format == "avi" else frame.pts  # AVI keeps no display times
        time = None if stamp is None else stamp * frame.time_base
        passed = float(time - self._last) if time is not None and self._last is not None else 0.0
        if passed <= 0 or (passed > _JUMP and self._format.startswith("mpeg")):
            passed = self._length + lost * (self._length or self._usual)
        steps = max(round(passed / (self._length or self._usual)) + (not self._length), 1)
        self.seconds, self._last = self.seconds + passed, time
        self._length = float((frame.duration or 0) * (frame.time_base or 0)) or self._usual
        return steps


class _Display:
    """In sRGB, with square pixels, and turned and mirrored as its display matrix says."""

    def __init__(self, stream: Any) -> None:
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        self._aspect = min(max(float(aspect), 0.1), 10)
        self._graphs: dict[tuple[object, ...], Any] = {}

    def __call__(self, frame: Any) -> Image.Image:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
            frame.colorspace = _BT709  # as players assume
        if frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES:
            frame = self._in_srgb(frame)
        if (width := max(round(frame.width * self._aspect), 1)) * frame.height > MAX_PIXELS:
            raise ValueError(f"a frame has over {MAX_PIXELS // 10**6} million pixels")
        image = frame.to_image(width=width, interpolation="BICUBIC" if self._aspect != 1 else None)
        if matrix is None:
            return image
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        if a * d < b * c:
            image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
        return image.rotate(-round(np.degrees(np.arctan2(b, a))), expand=True)

    def _in_srgb(self, frame: Any) -> Any:
        """White stays white, and highlights are clipped. FFmpeg's own curve dims everything."""
        import av

        key = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
        if key not in self._graphs:  # its table takes seconds
            graph = av.filter.Graph()
            names = "width", "height", "pix_fmt", "colorspace", "range"
            source = graph.add(
                "buffer", time_base="1/25", **dict(zip(names, map(str, key), strict=True))
            )
            wanted = "out_primaries=bt709:intent=relative_colorimetric"
            wanted += ":out_transfer=iec61966-2-1" * (frame.color_trc in _HDR_TRANSFERS)
            nodes = (
                graph.add("scale", wanted),
                graph.add("format", "rgb24"),
                graph.add("buffersink"),
            )
            graph.link_nodes(source, *nodes).configure()
            self._graphs = {key: graph}
        # Without the side data, whose changes from frame to frame would each make a new table.
        bare: Any = av.VideoFrame(frame.width, frame.height, frame.format.name)
        for name in "colorspace", "color_range", "color_trc", "color_primaries":
            setattr(bare, name, getattr(frame, name))
        for source, target in zip(frame.planes, bare.planes, strict=True):
            rows, room = (
                np.frombuffer(p, np.uint8).reshape(-1, p.line_size) for p in (source, target)
            )
            shared = min(rows.shape[1], room.shape[1])
            room[:, :shared] = rows[:, :shared]
        self._graphs[key].push(bare)
        return self._graphs[key].pull()


def frame_count(path: Path) -> int:
    """As the file states it, or 0 if it does not."""
    with contextlib.suppress(ImageError), _opened(path) as (_, stream):
        return stream.frames
    return 0


def write_video(path: Path, frames: Iterable[Frame], source: Path, every: int) -> None:
    """Write every Nth frame of `source`, each at its own time, in BT.709 and without sound."""
    with _opened(source) as (_, original):
        rate = (_rate(original) / every).limit_denominator(1001)
    import av

    codec = "libvpx-vp9" if path.suffix.lower() == ".webm" else "h264"
    try:
        with av.open(str(path), "w") as container:
            stream: Any = None
            last = -1
            for frame in frames:
                if stream is None:
                    stream = container.add_stream(codec, rate)
                    # Players expect colour at half resolution, which needs even sides.
                    size = [side + side % 2 for side in frame.image.size]
                    encoder = stream.codec_context
                    encoder.width, encoder.height = size
                    encoder.pix_fmt, encoder.time_base, encoder.color_range = (
                        "yuv420p",
                        _TICK,
                        _LIMITED,
                    )
                    encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
                encoded = av.VideoFrame.from_image(frame.image).reformat(
                    size[0], size[1], "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
                )
                encoded.pts = last = max(round((frame.time or 0) / _TICK), last + 1)
                encoded.time_base, encoded.duration = _TICK, round(1 / rate / _TICK)
                container.mux(stream.encode(encoded))
            if stream is not None:
                container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OutputError(f"Cannot write {path.name} ({error.strerror}): use .mp4.") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """Whatever goes wrong in the block is this file's failure, and not the job's."""
    try:
        import av
    except ImportError as error:
        raise ImageError(f"{path} is a video: {install_extra('video')}.") from error
    # With no protocols, or a playlist in disguise could make FFmpeg fetch from the web.
    settings: dict[str, Any] = {"options": {"protocol_whitelist": "none"} | _LIMIT}
    if int(av.__version__.partition(".")[0]) < 19:  # which reads any tag, and rejects this
        settings["metadata_errors"] = "ignore"
    try:
        with path.open("rb") as file, av.open(file, **settings) as container:
            if not container.streams.video:
                raise ImageError(f"{path} has no video in it: give one that plays.")
            yield container, container.streams.best("video")
    except ImageError:
        raise
    except Exception as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())[:200]
        raise ImageError(f"Cannot read the video {path} ({cause}): give one that plays.") from error


def _rate(stream: Any) -> Fraction:
    rate = stream.average_rate or stream.guessed_rate
    return Fraction(rate.numerator, rate.denominator) if rate else Fraction(25)
