import pytest

from la_jax.data.images import find_files
from la_jax.evaluation import compare, read_dataset, score
from la_jax.training import read_training_set
from tests.datasets.helpers import boxes, by_image, photo, refused, write
from tests.evaluation.helpers import results, write_json

SIZE = (200, 100)
LINE, BOX = "1 0.5 0.5 0.2 0.4\n", (80, 30, 120, 70)
NAMES = "names: [cat, dog]\n"


def yolo(folder, labels=LINE, config="val: images\n" + NAMES):
    write(folder, {"data.yaml": config, "images/a.png": SIZE, "labels/a.txt": labels})
    return folder / "data.yaml"


@pytest.mark.parametrize(
    ("config", "images"),
    [
        ("path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n", "images/{}"),
        ("train: ../train/images\nvalid: ../val/images\n", "{}/images"),
        ("train: C:\\me\\train\\images\nval: [/content/pets/val/images]\n", "{}/images"),
        ("path: sub\ntrain: images/train\nval: images/val\n", "sub/images/{}"),
        ("train: train.txt\nval: val.txt\n", "images/{}"),
        ("train: train\nval: val\n", "{}"),
    ],
)
def test_yolo_splits(config, images, tmp_path):
    for split in "train", "val":
        folder = images.format(split)
        write(tmp_path, {f"{folder}/{split}.png": SIZE, f"{split}.txt": f"./{folder}/{split}.png"})
        write(tmp_path, {f"{folder.replace('images', 'labels')}/{split}.txt": LINE})
    path = write(tmp_path, {"data.yaml": config + NAMES}) / "data.yaml"
    dataset = read_dataset(path)
    assert by_image(dataset) == {"val.png": {"dog": [BOX]}} and len(find_files(dataset)) == 1
    assert dataset.categories == {0: "cat", 1: "dog"}
    training = read_training_set(tmp_path)
    assert list(training.by_image) == ["train.png"]
    assert read_dataset(training.path, **training.options).digest == training.digest
    assert "give --split with one of train, val" in refused(path, split="test")


def test_a_missing_split_never_takes_anothers_images(tmp_path):
    assert "is not there" in refused(yolo(tmp_path, config="val: /old/val/images\n" + NAMES))


@pytest.mark.parametrize(
    ("labels", "more"),
    [
        ("1 0.4 0.3 0.6 0.3 0.5 0.7", ""),
        ("1 0.4 0.5 0.5 0.3 0.6 0.5 0.5 0.7", ""),
        ("1 0.5 0.5 0.2 0.4 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
        ("1 0.5 0.5 0.2 0.4 0.93", ""),
        ("\r\n1.0\t0,5\t0,5\t0,2\t0,4\r\n\r\n".encode("utf-16"), ""),
        (LINE + LINE, ""),
        (LINE + "7 0.5 0.5 0.1 0.1\n0 50 50 10 10\n0 0.5\n", ""),
    ],
)
def test_yolo_lines(labels, more, tmp_path):
    dataset = read_dataset(yolo(tmp_path, labels, f"val: images\n{NAMES}{more}"))
    assert by_image(dataset) == {"a.png": {"dog": [BOX]}}


def test_yolo_images_without_labels_and_labels_without_images(tmp_path):
    write(tmp_path, {"images/b.png": SIZE, "images/c.png": SIZE, "labels/c.txt": ""})
    write(tmp_path, {"labels/gone.txt": LINE})
    dataset = read_dataset(yolo(tmp_path))
    assert by_image(dataset) == {"a.png": {"dog": [BOX]}, "b.png": {}, "c.png": {}}
    assert "(b.png)" in dataset.notes[0] and "(gone.txt)" in dataset.notes[1]


def test_yolo_fractions_are_of_the_upright_photo(tmp_path):
    path = yolo(tmp_path)
    photo(tmp_path / "images/a.png", SIZE[::-1])
    assert boxes(read_dataset(path).samples[0]) == {"dog": [BOX]}
    assert boxes(read_dataset(path, orientation="stored").samples[0]) == {
        "dog": [(40, 60, 60, 140)]
    }


def test_yolo_labels_with_classes_txt(tmp_path):
    write(tmp_path, {"images/a.png": SIZE, "labels/a.txt": LINE, "classes.txt": "cat\ndog\n"})
    for given in "", "labels", "labels/a.txt":
        assert by_image(read_dataset(tmp_path / given)) == {"a.png": {"dog": [BOX]}}


def test_darknets_layout_with_the_images_elsewhere(tmp_path):
    export = {"train.txt": "data/obj/a.png", "obj/a.txt": LINE, "obj.names": "cat\ndog"}
    write(tmp_path / "export", export)
    dataset = read_dataset(tmp_path / "export", write(tmp_path / "photos", {"a.png": SIZE}))
    assert by_image(dataset) == {"a.png": {"dog": [BOX]}}


def test_yaml_is_never_run_or_expanded(tmp_path):
    tag = f"names: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    assert "never run" in refused(yolo(tmp_path, config=f"val: images\n{tag}"))
    assert not (tmp_path / "made").exists()
    nested = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    config = f"val: images\na0: &a0 x\n{nested}names: *a60"
    assert "aliases" in refused(yolo(tmp_path, config=config))


BNDBOX = "<bndbox><xmin>80</xmin><ymin>30</ymin><xmax>120.0</xmax><ymax>70</ymax></bndbox>"


def voc(*objects, name="a.png"):
    inside = "".join(f"<object><name>dog</name>{each}</object>" for each in objects)
    return f"<annotation><filename>{name}</filename>{inside}</annotation>"


@pytest.mark.parametrize(
    "inside",
    [
        f"<part><name>head</name>{BNDBOX.replace('80', '99')}</part>{BNDBOX}",
        "<bndbox><xmax>80</xmax><xmin>120</xmin><ymin>30</ymin><ymax>70</ymax></bndbox>",
        "<polygon><x1>80</x1><y1>30</y1><x2>120</x2><y2>30</y2><x3>90</x3><y3>70</y3></polygon>",
        "<robndbox><cx>100</cx><cy>50</cy><w>56.5685</w><h>0</h><angle>0.785398</angle></robndbox>",
        "<bndbox><xmin>100</xmin><ymin>21.7157</ymin><xmax>100</xmax><ymax>78.2843</ymax></bndbox>"
        "<attributes><attribute><name>rotation</name><value>45.0</value></attribute></attributes>",
    ],
    ids=["parts", "backwards", "polygon", "roLabelImg", "CVAT"],
)
def test_voc_objects(inside, tmp_path):
    write(tmp_path, {"a.xml": voc(inside)})
    assert by_image(read_dataset(tmp_path)) == {"a.png": {"dog": [BOX]}}


def test_a_voc_kit_with_splits_and_difficult_objects(tmp_path):
    files = {
        "Annotations/a.xml": voc(BNDBOX, f"<difficult>1</difficult>{BNDBOX}", name="old.jpg"),
        "Annotations/b.xml": voc(BNDBOX, name="b.png"),
        "Annotations/c.xml": "<annotation>",
        "ImageSets/Main/val.txt": "a\n",
        "ImageSets/Main/train.txt": "b\n",
        "ImageSets/Main/dog_val.txt": "a  1\n",
    }
    write(tmp_path, files | {f"JPEGImages/{name}": SIZE for name in ("a.png", "b.png", "old.jpg")})
    dataset = read_dataset(tmp_path)
    assert find_files(dataset) == {"a.png": tmp_path / "JPEGImages/a.png"}
    assert [target.crowd for target in dataset.samples[0].targets] == [False, True]
    assert list(read_dataset(tmp_path / "ImageSets/Main/train.txt").by_image) == ["b.png"]
    everything = read_dataset(tmp_path / "Annotations")
    assert (len(everything), everything.left_out) == (2, 1)


@pytest.mark.parametrize(("box", "false"), [([0, 0, 50, 50], 0), ([10, 10, 10, 10], 2)])
def test_only_boxes_that_fit_a_difficult_object_are_ignored(tmp_path, box, false):
    corners = "<xmin>0</xmin><ymin>0</ymin><xmax>50</xmax><ymax>50</ymax>"
    write(tmp_path, {"a.xml": voc(BNDBOX, f"<difficult>1</difficult><bndbox>{corners}</bndbox>")})
    found = results((1, 1, box, 0.9), (1, 1, box, 0.8), (1, 1, [80, 30, 40, 40], 0.7))
    result = score(write_json(tmp_path / "found.json", found), read_dataset(tmp_path))
    metrics, expected = result.metrics, pytest.approx(1 / (1 + false))
    assert metrics["coco"]["AP"] == expected and metrics["strict"]["precision@0.5"] == expected
    assert compare(result, result, resamples=1).figures["coco"]["AP"]["first"] == expected
    assert (metrics["coco"]["AR100"], sum(metrics["errors"].values())) == (1, false)


@pytest.mark.parametrize(
    ("encoding", "name"), [("GBK", "狗"), ("windows-1251", "собака"), ("UTF-16", "chien âgé")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(encoding, name, tmp_path):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc(BNDBOX).replace("dog", name)
    assert read_dataset(write(tmp_path, {"a.xml": text.encode(encoding)})).classes == (name,)


def test_xml_that_declares_no_encoding_must_be_unicode(tmp_path):
    text = voc(BNDBOX).replace("dog", "café")
    assert "saved as UTF-8" in refused(write(tmp_path, {"a.xml": text.encode("cp1252")}))


def test_xml_with_padding_and_comments(tmp_path):
    text = '\n<?xml version="1.0"?>' + voc(BNDBOX).replace("dog", "<!-- a pet -->dog") + "\x1a"
    assert by_image(read_dataset(write(tmp_path, {"a.xml": text}))) == {"a.png": {"dog": [BOX]}}


@pytest.mark.parametrize("doctype", ['[<!ENTITY e SYSTEM "{}/name.txt">]', 'SYSTEM "{}/a.dtd"'])
def test_xml_entities_are_never_expanded(doctype, tmp_path):
    text = f"<!DOCTYPE a {doctype.format(tmp_path)}>" + voc(BNDBOX, name="&e;")
    write(tmp_path, {"name.txt": "a.png", "a.dtd": '<!ENTITY e "a.png">', "a.xml": text})
    assert "entities" in refused(tmp_path / "a.xml")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "image,x,y\n"),
        ("a.txt", "Some notes"),
        ("a.xml", "<annotations/>"),
        ("a.yaml", "epochs: 3"),
        ("a.png", SIZE),
    ],
)
def test_an_unknown_kind_gets_the_list_of_known_ones(name, content, tmp_path):
    for given in write(tmp_path, {name: content}), tmp_path / name:
        line = refused(given)
        assert all(kind in line for kind in ("COCO", "YOLO", "VOC", "Parquet", "conversations"))
