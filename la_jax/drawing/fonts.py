"""Fonts for labels in any script, from those that the system has."""

import functools
import subprocess

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Run = tuple[str, Font]

Face = tuple[str, int]  # a font file, and the index of a face in it

# Pillow finds these by name in the system's font folders, which serves macOS and Windows, where
# there is no fontconfig to ask. The first one present sets the look of Latin labels.
_USUAL = (
    *("LiberationSans-Bold.ttf", "Arial Bold.ttf", "arialbd.ttf", "DejaVuSans-Bold.ttf"),
    *("NotoSansCJK-Bold.ttc", "Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
    *("msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf", "seguisym.ttf"),
)

_PROBE_SIZE = 24
_NOT_A_CHARACTER = "\U0010ffff"


def runs(text: str, size: int) -> list[Run]:
    """`text` cut into stretches, each with a font that has its characters."""
    stretches: list[tuple[str, Face | None]] = []
    for character in text:
        # Spaces and digits stay in the font before them, so that a script is shaped as a whole.
        if stretches and (character == " " or _has(stretches[-1][1], character)):
            stretches[-1] = (stretches[-1][0] + character, stretches[-1][1])
        else:
            stretches.append((character, _face_for(character)))
    return [(stretch, _load(face, size)) for stretch, face in stretches]


@functools.lru_cache(maxsize=4096)
def _face_for(character: str) -> Face | None:
    usual = next((face for face in _usual_faces() if _has(face, character)), None)
    if usual or character.isascii():
        return usual
    suggested = _ask_fontconfig(character)
    return suggested if suggested and _has(suggested, character) else None


@functools.cache
def _usual_faces() -> list[Face]:
    faces = []
    for name in _USUAL:
        try:
            faces.append((str(ImageFont.truetype(name).path), 0))
        except OSError:
            continue
    return faces


def _ask_fontconfig(character: str) -> Face | None:
    pattern = f"sans-serif:bold:scalable=true:charset={ord(character):x}"
    try:
        command = ["fc-match", "--format=%{index} %{file}", pattern]
        reply = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        index, file = reply.stdout.split(" ", 1)
        return file, int(index)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@functools.lru_cache(maxsize=16384)
def _has(face: Face | None, character: str) -> bool:
    """Pillow does not tell, so compare with what the font draws for a character that it lacks."""
    try:
        font = _load(face, _PROBE_SIZE)
        return bytes(font.getmask(character)) != bytes(font.getmask(_NOT_A_CHARACTER))
    except OSError:  # such as a colour emoji font, which comes in one size only
        return False


@functools.lru_cache(maxsize=64)
def _load(face: Face | None, size: int) -> Font:
    return ImageFont.truetype(face[0], size, face[1]) if face else ImageFont.load_default(size)
