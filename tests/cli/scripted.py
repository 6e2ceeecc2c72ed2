"""A model with scripted answers, since a real one cannot be told to misspell a label or to stop."""

import json
from pathlib import Path

from la_jax.checkpoints import open_checkpoint
from la_jax.processing.parser import parse_answer

BOX = "<box><100><200><500><1000></box>"
NOTHING = "<ref>cat</ref><box>None</box><ref>dog</ref><box>None</box><|im_end|>"


class ScriptedLocator:
    def __init__(self):
        self.checkpoint = open_checkpoint("demo")
        self.config, self.files, self.weights = self.checkpoint.config, [], "weights"
        self.answer = f"<ref>Cat</ref>{BOX}<ref>dog</ref>{BOX}<|im_end|>"
        self.stop_reason = "end"
        self.items = []  # every frame and prompt that it has answered
        self.before_item = {}  # position among those -> something to do

    def digest(self, options):
        return self.weights

    def ask_groups(self, groups, batch_size=None, repeatable=False, **options):
        self.batch_size, self.options = batch_size, options
        return ((tag, list(self._answers(items))) for tag, items in filter(None, groups))

    def _answers(self, items):
        ids = self.checkpoint.tokenizer.encode(self.answer)
        for frame, prompt, _ in items:
            self.before_item.pop(len(self.items), lambda: None)()
            self.items.append((frame, prompt))
            yield parse_answer(
                ids,
                [0.5] * len(ids),
                tokenizer=self.checkpoint.tokenizer,
                tokens=self.config.tokens,
                image=frame.image,
                path=frame.path,
                prompt=prompt,
                steps=1,
                stop_reason=self.stop_reason,
                timings={},
            )

    def asked(self):
        """The files that it has been asked about since the last call."""
        names, self.items = [frame.path for frame, _ in self.items], []
        return names


def interrupt():
    raise KeyboardInterrupt


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def listing(folder):
    """Without hidden files."""
    found = (p.relative_to(folder) for p in Path(folder).rglob("*") if p.is_file())
    return sorted(p.as_posix() for p in found if not p.name.startswith("."))
