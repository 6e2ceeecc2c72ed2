"""Small datasets, and a stand-in for a Locator that answers from a script."""

import json
from functools import cache
from itertools import islice

import numpy as np

from la_jax import demo
from la_jax.checkpoints import open_checkpoint
from la_jax.evaluate import main
from la_jax.evaluation import read_dataset, score
from la_jax.files import content_digest
from la_jax.processing.chat import answer_ids
from la_jax.processing.parser import parse_answer
from la_jax.runtime.requests import as_list
from tests.support import DATA

GOLDEN = DATA / "evaluation"
SCENES = json.loads(demo.ANNOTATIONS.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def coco(boxes, names=("cat", "dog"), images=2):
    """A dataset from (image id, category id, xywh) rows. Ids count from 1."""
    return {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 100, "height": 100}
            for n in range(1, images + 1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": box}
            for n, (image, category, box) in enumerate(boxes, 1)
        ],
    }


def command(output, *flags):
    """Run the command, which must succeed, and give its metrics."""
    assert main([*map(str, flags), "--output", str(output)]) == 0
    return json.loads((output / "metrics.json").read_text())


def refusal(capsys, *flags):
    """Run the command, which must fail in one line, and give that line."""
    capsys.readouterr()
    assert main([*map(str, flags)]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    return line


@cache
def _checkpoint():
    return open_checkpoint("demo")


class Scripted:
    """Answers with `script(prompt text)`, and reads a few items ahead as batching does."""

    backend, hook_patterns = "scripted", ()

    def __init__(self, script, stop_reason="end"):
        self.script, self.stop_reason = script, stop_reason
        self.config, self.files = _checkpoint().config, _checkpoint().files
        self.asked, self.options = [], None

    def ask_groups(self, groups, batch_size=None, **options):
        self.options, groups = options, iter(groups)
        while batch := list(islice(groups, 3)):
            self.asked += [item for _, items in batch for item in items]
            for tag, items in batch:
                yield tag, [self._answer(as_list(image)[0], prompt) for image, prompt, _ in items]

    def digest(self, options):
        return content_digest(self.files)

    def _answer(self, image, prompt):
        answer = self.script(str(prompt))
        if isinstance(answer, Exception):
            return answer
        ids = answer_ids(_checkpoint().tokenizer, answer)
        return parse_answer(
            ids,
            np.linspace(0.9, 0.5, len(ids)),
            tokenizer=_checkpoint().tokenizer,
            tokens=self.config.tokens,
            image=image,
            path=None,
            prompt=prompt,
            steps=1,
            stop_reason=self.stop_reason,
            timings={},
        )


def scored(folder, annotations, results, **options):
    """Score COCO results without writing a run."""
    dataset = read_dataset(write_json(folder / "annotations.json", annotations))
    return score(write_json(folder / "predicted.json", results), dataset, **options)


def results(*rows):
    """COCO results from (image id, category id, xywh, score) rows."""
    return [
        dict(zip(("image_id", "category_id", "bbox", "score"), row, strict=True)) for row in rows
    ]
