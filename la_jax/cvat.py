"""A function for CVAT's auto-annotation. It runs in the process of `cvat-cli`.

cvat-cli task auto-annotate 7 --function-module la_jax.cvat -p classes=str:cat,remote
"""

import inspect
from typing import Any

from PIL import Image

from la_jax import prompts
from la_jax.config import DEFAULT_MODEL
from la_jax.locator import Locator


class Function:
    def __init__(self, classes: str, model: str = DEFAULT_MODEL, **options: Any) -> None:
        """CVAT does not tell the task's labels, so `classes` names them, with commas between.

        `options` are the keywords of `Locator.load` and `Locator.detect`.
        """
        import cvat_sdk.auto_annotation as cvat

        self._classes = prompts.distinct_classes(filter(str.strip, classes.split(",")))
        self.spec = cvat.DetectionFunctionSpec(
            labels=[cvat.label_spec(name, number) for number, name in enumerate(self._classes)]
        )
        loading = inspect.signature(Locator.load).parameters.keys() & options.keys()
        self._locator = Locator.load(model, **{name: options.pop(name) for name in loading})
        self._options, self._rectangle = options, cvat.rectangle

    def detect(self, context: Any, image: Image.Image) -> list[Any]:
        result = self._locator.detect(image, self._classes, **self._options)
        kept = result.filter(min_score=context.conf_threshold or 0, drop_unasked=True)
        return list(map(self._rectangle, kept.class_id.tolist(), kept.xyxy.tolist()))


create = Function
