"""What people do to a dataset of each format. An image is known by the number that it shows."""

import json
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from la_jax.data.images import find_files
from la_jax.data.read import read_splits


class Held(NamedTuple):
    place: object  # its id, or its split and name
    labels: object


def paint(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100), (number,) * 3).save(path)


def number_of(path):
    with Image.open(path) as image:
        return image.getpixel((0, 0))[0]


def forget_hidden_files():
    for path in list(Path().rglob(".*")):
        if path.is_file():
            path.unlink()


def once_each(pairs):
    pairs = list(pairs)
    assert len(dict(pairs)) == len(pairs), "an image is in the dataset twice"
    return dict(pairs)


class Owner:
    path = "set"

    def samples(self):
        return once_each(
            (number_of(find_files(dataset)[sample.file_name]), sample)
            for dataset in read_splits(self.path).values()
            for sample in dataset.samples
        )

    def move(self, number):
        """To another split, where the format has any."""


class Coco(Owner):
    path, flags = "labels.json", ("--coco", "labels.json")

    def load(self):
        return json.loads(Path(self.path).read_bytes())

    def state(self):
        if not Path(self.path).exists():
            return {}
        file = self.load()
        folder = file["la_jax"]["facts"]["images"]
        names = {each["id"]: each["name"] for each in file["categories"]}
        ids = [each["id"] for each in file["annotations"]]
        assert len(set(ids)) == len(ids)

        def held(image):
            own = [
                a | {"name": names[a["category_id"]]}
                for a in file["annotations"]
                if a["image_id"] == image["id"]
            ]
            return Held(image["id"], json.dumps([own, image.get("note")]))

        return once_each((number_of(Path(folder, i["file_name"])), held(i)) for i in file["images"])

    def correct(self, number):
        file, id = self.load(), self.state()[number].place
        next(image for image in file["images"] if image["id"] == id)["note"] = "mine"
        own = [each for each in file["annotations"] if each["image_id"] == id]
        if own:
            own[0]["bbox"][0] += 3
        else:
            new = max([0, *(each["id"] for each in file["annotations"])]) + 1
            file["annotations"].append(
                {"id": new, "image_id": id, "category_id": 1, "bbox": [1, 2, 3, 4]}
            )
        Path(self.path).write_text(json.dumps(file, indent=1))

    def remove(self, number):
        file, id = self.load(), self.state()[number].place
        file["images"] = [each for each in file["images"] if each["id"] != id]
        file["annotations"] = [each for each in file["annotations"] if each["image_id"] != id]
        Path(self.path).write_text(json.dumps(file))


class Yolo(Owner):
    flags = "--yolo", "set"

    def state(self):
        return once_each(
            (
                number_of(image),
                Held((image.parent.name, image.name), self._labels(image).read_text()),
            )
            for image in Path("set/images").glob("*/[!.]*")
        )

    def correct(self, number):
        labels = self._labels(self._image(number))
        labels.write_text("0 .5 .5 .1 .1\n" + labels.read_text().partition("\n")[2])

    def remove(self, number):
        self._image(number).unlink()

    def move(self, number):
        image = self._image(number)
        other = "val" if image.parent.name == "train" else "train"
        for file in image, self._labels(image):
            file.rename(file.parents[1] / other / file.name)

    def _image(self, number):
        return Path("set/images", *self.state()[number].place)

    def _labels(self, image):
        return Path("set/labels", image.parent.name, f"{image.stem}.txt")


class LabelMe(Owner):
    flags = "--labelme", "set"

    def state(self):
        texts = {file: file.read_text() for file in Path("set").glob("*.json")}
        return once_each(
            (number_of(Path("set", json.loads(text)["imagePath"])), Held(file, text))
            for file, text in texts.items()
        )

    def correct(self, number):
        file, text = self.state()[number]
        document = json.loads(text)
        shape = {"label": "cat", "points": [[9, 8], [1, 2]], "shape_type": "rectangle"}
        file.write_text(json.dumps(document | {"shapes": [shape, *document["shapes"][1:]]}))

    def remove(self, number):
        self.state()[number].place.unlink()


class LabelStudio(Owner):
    flags, file = ("--label-studio", "set"), Path("set/tasks.json")

    def state(self):
        tasks = json.loads(self.file.read_text()) if self.file.exists() else []
        names = [task["data"]["image"].partition("?d=")[2] for task in tasks]
        return once_each(
            (number_of(Path("set", name)), Held(name, json.dumps(task)))
            for name, task in zip(names, tasks, strict=True)
        )

    def correct(self, number):
        self._edit(number, lambda task: [task | {"annotations": task["predictions"], "id": number}])

    def remove(self, number):
        self._edit(number, lambda task: [])

    def _edit(self, number, change):
        tasks = {n: [json.loads(held.labels)] for n, held in self.state().items()}
        tasks[number] = change(*tasks[number])
        self.file.write_text(json.dumps([task for each in tasks.values() for task in each]))


OWNERS = {"coco": Coco, "yolo": Yolo, "labelme": LabelMe, "label-studio": LabelStudio}
