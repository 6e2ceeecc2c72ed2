"""Reading and writing files so that nothing is lost, whatever fails."""

from la_jax.files.digests import content_digest
from la_jax.files.paths import cache_folder
from la_jax.files.text import decode_text
from la_jax.files.writing import (
    atomic,
    cannot_write,
    check_writable,
    clear_leftovers,
    free_name,
    in_bytes,
    is_stream,
    write_text,
)

__all__ = [
    "atomic",
    "cache_folder",
    "cannot_write",
    "check_writable",
    "clear_leftovers",
    "content_digest",
    "decode_text",
    "free_name",
    "in_bytes",
    "is_stream",
    "write_text",
]
