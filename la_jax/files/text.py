"""Text, however an editor or a shell saved it."""

import contextlib
import logging
import re

log = logging.getLogger("la_jax.data")

# What a few words in another code page look like in Windows-1252. No Western language does.
_GARBLED = re.compile(r"[À-ÿ]{4}|(?<!\w)[À-ÿ]{2,}(?!\w)|[¹³¾¼Ÿ][^\W\d]|[^\W\d][¹¿Ÿ]")


def decode_text(data: bytes, name: object) -> str | None:
    """None unless it is UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    # The library judges text as prose, and takes some short names in valid UTF-8 for Windows-1252.
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes  # slow to import, so only here

    text = from_bytes(data, cp_isolation=["utf_16", "cp1252"]).best()
    if text is not None and text.encoding == "cp1252":
        if _GARBLED.search(str(text)):
            return None
        log.warning("%s is not UTF-8, so it was read as Windows-1252.", name)
    return None if text is None else str(text)
