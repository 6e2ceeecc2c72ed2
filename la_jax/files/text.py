"""Text, however an editor or a shell saved it."""

import json
import logging
import math

log = logging.getLogger("la_jax.data")


def decode_text(data: bytes, name: object) -> str | None:
    """None if it is neither Unicode nor Windows-1252."""
    from charset_normalizer import from_bytes  # slow to import, so only here

    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    readings = from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    # Odd names can make Windows-1252 look the likelier, but valid Unicode is no accident.
    text = min(readings, key=lambda each: each.encoding == "cp1252", default=None)
    if text is not None and text.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it was read as Windows-1252.", name)
    return None if text is None else str(text)
