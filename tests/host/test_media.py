"""What cameras, satellites and exporters write gives what its ordinary control gives."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from la_jax import LaJaxError, read_frames
from la_jax.processing import tiff
from la_jax.processing.images import read_image
from la_jax.processing.video import is_video, write_video
from tests.caps import capped
from tests.support import DATA, lengthy

MEDIA = DATA / "media"
SCENE = np.asarray(read_image(MEDIA / "aerial-fourth-band/control.tif"))


def distance(image, control):
    return np.abs(np.asarray(image, int) - np.asarray(control, int)).mean()


@pytest.mark.parametrize(
    "name, control, most",
    [
        ("video-tag-not-utf8/yard.avi", "control.mp4", 1),
        ("video-tag-not-utf8/yard.mov", "control.mp4", 1),
        ("mirrored-phone-video/mirrored.mp4", "control.mp4", 1),
        ("mirrored-phone-video/portrait.mp4", "control.mp4", 1),
        ("non-square-pixels/narrow.mp4", "control.mp4", 2),
        ("frame-times/reordered.avi", "control.mp4", 1),
        pytest.param("hdr-video/hdr10.mp4", "control.mp4", 3, marks=lengthy),
        ("hdr-video/hlg.mov", "control.mp4", 3),
        *(
            (f"camera-video-suffixes/shelf.{end}", "control.mts", 2)
            for end in ("ts", "asf", "h264", "mxf")
        ),
        *(
            (f"sixteen-bit-geotiff/{name}.tif", "control.tif", 0.1)
            for name in ("plain", "by-band", "by-band-deflate", "by-band-plain", "nodata")
        ),
        ("aerial-fourth-band/survey.tif", "control.tif", 0),
        ("thermal-narrow-range/thermal.png", "control.png", 1),
        ("wide-gamut-profile/edited.png", "control.png", 1),
    ],
)
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_case_shows_what_its_control_shows(name, control, most, caplog):
    frames, controls = read_frames(MEDIA / name), read_frames((MEDIA / name).with_name(control))
    for frame, expected in zip(frames, controls, strict=True):
        assert distance(frame.image, expected.image) <= most
        assert (frame.number, frame.time) == pytest.approx((expected.number, expected.time))
    assert not caplog.text


def test_a_satellites_twelve_bits():
    image = np.asarray(read_image(MEDIA / "sixteen-bit-geotiff/plain.tif"))
    assert (image.min(), image.max()) == (35, 234)  # 560 and 3,760 of 4,095


def test_joined_recordings_have_one_clock_also_when_drawn(tmp_path):
    source = MEDIA / "frame-times/joined.mts"
    write_video(tmp_path / "drawn.mp4", read_frames(source), source, 1)
    for path in source, tmp_path / "drawn.mp4":
        assert [frame.time for frame in read_frames(path)] == pytest.approx(np.arange(10) / 10)
    with av.open(tmp_path / "drawn.mp4") as container:
        frame = next(container.decode(video=0))
        assert (frame.colorspace, frame.color_primaries, container.duration) == (1, 1, 10**6)
    assert distance(next(read_frames(path)).image, next(read_frames(source)).image) < 2


def test_a_bad_frame_is_named_and_passed(caplog):
    frames = list(read_frames(MEDIA / "one-bad-frame/glitch.mp4"))
    assert [(f.number, f.time) for f in frames] == [(n, n / 10) for n in range(12) if n != 3]
    assert "left out: 3." in caplog.text


def clip(path, frames=30, codec="mpeg4", sound=0, first=0, matrix=None, format=None, **options):
    noise = np.random.default_rng(0).integers(0, 40, (frames, *SCENE.shape), np.uint8)
    with av.open(str(path), "w", format, options) as container:
        video = container.add_stream(codec, 25, width=140, height=112)
        video.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if matrix:
            video.set_display_matrix(
                [65536 * n for n in (*matrix[:2], 0, *matrix[2:], 0, 0, 0, 2**14)]
            )
        if sound:
            audio = container.add_stream("aac", 8000, layout="mono")
            samples = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * sound), np.float32), "fltp", "mono"
            )
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode()])
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(SCENE - np.minimum(noise[number], SCENE))
            frame.pts, frame.time_base = first + number, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


@pytest.mark.parametrize(
    "matrix",
    [(1, 0, 0, -1), (-1, 0, 0, 1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0), (0, -1, 1, 0)],
)
def test_every_display_matrix(matrix, tmp_path):
    (frame,) = read_frames(clip(tmp_path / "a.mp4", 1, "h264", matrix=matrix))
    a, b, c, d = matrix  # (x, y) is shown at (ax + cy, bx + dy)
    expected = SCENE[::d, ::a] if a else SCENE.transpose(1, 0, 2)[::b, ::c]
    assert distance(frame.image, expected - 19) < 8


@pytest.mark.parametrize(
    "name, codec, format",
    [
        ("a.mjpeg", "mjpeg", "mjpeg"),
        ("cam", "mjpeg", "mjpeg"),
        ("a.dat", "mpeg4", "avi"),
        ("a.jpg", "mpeg4", "mp4"),
        ("a.m2v", "mpeg2video", "mpeg2video"),
    ],
)
def test_a_named_file_is_a_video_if_ffmpeg_says_so(name, codec, format, tmp_path):
    assert len(list(read_frames(clip(tmp_path / name, codec=codec, format=format)))) == 30


def test_text_and_images_are_no_videos(tmp_path):
    (tmp_path / "a.txt").write_text("words\n" * 1000)
    Image.fromarray(SCENE).save(tmp_path / "photo", "JPEG")
    assert not any(map(is_video, [*tmp_path.iterdir(), DATA / "pictures/animated.gif"]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("how", [{"sound": 4}, {"first": -12}, {"first": 100}], ids=str)
def test_a_whole_video_does_not_end_early(suffix, how, tmp_path, caplog):
    assert len(list(read_frames(clip(tmp_path / f"a.{suffix}", **how)))) >= 18 and not caplog.text


@pytest.mark.parametrize(
    "name, options", [("a.mkv", {}), ("a.avi", {}), ("a.mp4", {"movflags": "faststart"})]
)
def test_a_video_that_is_cut_a_little_is_noticed(name, options, tmp_path):
    data = clip(path := tmp_path / name, **options).read_bytes()
    path.write_bytes(data[: int(0.92 * len(data))])
    with pytest.raises(LaJaxError, match="--allow-truncated"):
        list(read_frames(path))
    assert 15 < len(list(read_frames(path, allow_truncated=True))) < 30


def test_a_video_of_huge_frames_is_refused(tmp_path):
    Image.new("L", (16, 16)).save(file := io.BytesIO(), "JPEG")
    data = bytearray(file.getvalue())
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = struct.pack(">HH", 15_000, 15_000)
    (tmp_path / "a.mjpeg").write_bytes((data[:-2] + bytes(10**6) + data[-2:]) * 2)
    with capped(), pytest.raises(LaJaxError, match="million pixels"):
        list(read_frames(tmp_path / "a.mjpeg"))


def saved(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("fault", [np.s_[5, 5], np.s_[:, 9], np.s_[:3, :3], np.s_[:20]], ids=str)
@pytest.mark.parametrize(
    "form", [np.copy, saved, lambda values: png(values[..., 1])], ids=["array", "tiff", "png"]
)
def test_hot_pixels_rescale_nothing(form, fault):
    clean = SCENE.astype(np.uint16) * 16
    hot = clean.copy()
    hot[fault] = 65535
    assert (
        distance(
            np.asarray(read_image(form(hot)))[20:, 10:],
            np.asarray(read_image(form(clean)))[20:, 10:],
        )
        == 0
    )


@pytest.mark.parametrize(
    "dtype, scale, blank",
    [
        ("i2", 16, -9999),
        ("f4", 16, np.nan),
        ("f4", 1 / 255, -3.4028235e38),
        ("f8", 1, -1),
        ("u4", 16, 0),
        ("f2", 1, np.inf),
        ("u1", 1, None),
    ],
)
@pytest.mark.parametrize(
    "layout",
    [
        {"planarconfig": "contig"},
        {"planarconfig": "separate", "compression": "lzw", "tile": (32, 32)},
    ],
    ids=["pixels", "bands"],
)
def test_gdals_types(dtype, scale, blank, layout):
    values = np.dstack([SCENE, SCENE[..., :2]]).astype(float) * scale
    values[:30, :30] = 255 if blank is None else blank
    values = (values.transpose(2, 0, 1) if layout["planarconfig"] == "separate" else values).astype(
        dtype
    )
    data = saved(
        values, photometric="minisblack", extratags=[(42113, "s", 0, str(blank))], **layout
    )
    image = np.asarray(read_image(data))
    assert distance(image[30:], SCENE[30:]) < 1 and (image[:30, :30] == 255).all()


@pytest.mark.parametrize(
    "low, high, dtype", [(7800, 8300, "u2"), (20, 36.5, "f4"), (-400, 900, "i2"), (290, 310, "f8")]
)
def test_a_narrow_or_signed_range_is_stretched(low, high, dtype):
    shapes = SCENE[..., 1] < 100
    values = (np.where(shapes, high, low) + np.arange(140) / 1000).astype(dtype)
    for image in values, saved(values):
        assert distance(read_image(image), 255 * shapes[..., None]) < 3


def test_eight_bits_in_floats_keep_their_low_contrast():
    fog = SCENE // 16 + 120
    assert distance(read_image(fog.astype(np.float32) / 255), fog) == 0


def test_a_real_alpha_and_overviews(caplog):
    alpha = np.full(SCENE.shape[:2], 65535)
    alpha[:30] = 0
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        values = np.dstack([SCENE * np.uint16(257), alpha]).astype("u2").transpose(2, 0, 1)
        writer.write(values, photometric="rgb", planarconfig="separate", extrasamples=[2])
        writer.write(SCENE[::2, ::2], subfiletype=1)
    image = np.asarray(read_image(file.getvalue()))
    assert (image[:30] == 255).all() and distance(image[30:], SCENE[30:]) == 0 and not caplog.text


def test_a_missing_codec_names_its_extra(monkeypatch):
    def decode(*_, **__):
        raise ValueError("<COMPRESSION.LZW: 5> requires the 'imagecodecs' package")

    data = saved(SCENE.astype("f4"), photometric="rgb")
    monkeypatch.setattr(tifffile.TiffPage, "asarray", decode)
    monkeypatch.setattr(tiff, "find_spec", lambda name: None)
    with pytest.raises(LaJaxError, match=r"\[tiff\]"):
        read_image(data)
