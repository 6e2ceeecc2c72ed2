"""Whether the code that computes answers is the code that was shipped.

Shared traces, and resuming a run after an upgrade, are safe only for code that is known. So an
edited source file gets neither. After a change that is meant for everyone, run
`python -m la_jax.shipped` to write the new digest here.
"""

import hashlib
from pathlib import Path

SHIPPED = "d2767568695aac26"

_FILES = (
    *("model/**/*.py", "ops/**/*.py", "decoding/**/*.py", "modes.py", "prompts.py"),
    *("processing/patches.py", "processing/chat.py", "processing/parser.py"),
)


def _digest() -> str:
    paths = sorted(path for pattern in _FILES for path in Path(__file__).parent.glob(pattern))
    texts = (path.read_text("utf-8") for path in paths if ".ipynb_checkpoints" not in path.parts)
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


SOURCE = _digest()  # as imported, whatever happens to the files later
IS_EDITED = SOURCE != SHIPPED

if __name__ == "__main__":
    own = Path(__file__)
    own.write_text(own.read_text("utf-8").replace(f'"{SHIPPED}"', f'"{SOURCE}"', 1), "utf-8")
