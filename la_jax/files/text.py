"""Text, however an editor or a shell saved it."""

import logging

log = logging.getLogger("la_jax.data")


def decode_text(data: bytes, name: object) -> str | None:
    """None unless it is UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    from charset_normalizer import from_bytes  # slow to import, so only here

    # With no sample to judge by, the first encoding that fits is taken. Judged as prose, a short
    # list of names in valid UTF-8 can look likelier in Windows-1252.
    text = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if text is not None and text.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it was read as Windows-1252.", name)
    return None if text is None else str(text)
