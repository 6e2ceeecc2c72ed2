"""Which file a name means, and which way up its boxes were drawn."""

import pytest

from la_jax.data.images import check_images, find_files, load_image, read_header, turned_otherwise
from la_jax.errors import DatasetError
from la_jax.evaluation import read_dataset
from la_jax.processing.images import read_image
from tests.datasets.helpers import photo, write
from tests.evaluation.helpers import coco, write_json

EITHER, ONLY_UPRIGHT, ONLY_STORED = [5, 5, 20, 20], [5, 70, 20, 20], [70, 5, 20, 20]
UPRIGHT, STORED = (60, 100), (100, 60)


def named(folder, names, files):
    content = coco([]) | {"images": [{"id": n, "file_name": name} for n, name in enumerate(names)]}
    write(folder, dict.fromkeys(files, (4, 4)))
    return read_dataset(write_json(folder / "set.json", content))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a.png"], {"trip/a.png": None, "a.png": "a.png"}),
        (["a.png"], {"C:/set/trip/a.png": None, "C:/set/a.png": "a.png"}),
        (["a.png"], {"day/a.png": None, "night/a.png": None}),
        (["a.png"], {"./a.png": "a.png", "a.png": "a.png"}),
        (["a.png", "trip/b.png"], {"trip/a.png": None}),
        (["a.png"], {"a.jpg": None, "a": None, "a.png": "a.png"}),
        (["a.v2.PNG", "sub/b.jpg"], {"a.v2": "a.v2.PNG", "export/sub/B": "sub/b.jpg"}),
        (["a.png", "a.jpg", "b.png"], {"a": None, "b.jpg": "b.png"}),
    ],
)
def test_the_file_that_a_name_means(files, expected, tmp_path):
    found = find_files(named(tmp_path, expected, files))
    assert found == {name: tmp_path / file for name, file in expected.items() if file}


def test_a_file_stays_its_owners_outside_a_part_of_the_dataset(tmp_path):
    assert find_files(named(tmp_path, ["trip/a.png", "a.png"], ["a.png"]).first(1)) == {}


def test_a_whole_path_is_no_guess(tmp_path):
    assert len(find_files(named(tmp_path, [str(tmp_path / "a.png"), "a.png"], ["a.png"]))) == 2


def test_guesses_are_told(tmp_path, caplog):
    with pytest.raises(DatasetError, match="differ only in their suffix"):
        check_images(named(tmp_path, ["a"], ["a.png", "a.jpg"]))
    check_images(named(tmp_path, ["a.png", "trip/a.png", "b.jpg", "x/c.png"], ["b.png", "c.png"]))
    for part in "lead to one file", "another suffix was read (b.jpg)", "their folders (x/c.png)":
        assert part in caplog.text


def portraits(folder, written, size=STORED, exif=6, info=None, **options):
    content = coco([(n, 1, box) for n, box in enumerate(written, 1)], images=len(written))
    for image in content["images"]:
        image |= {"width": size[0], "height": size[1]}
        photo(folder / image["file_name"], STORED, exif)
    return read_dataset(write_json(folder / "set.json", content | {"info": info}), **options)


def frames(dataset):
    framed = [load_image(s, dataset.images / s.file_name) for s in dataset.samples]
    assert [f.size for f in framed] == [f.image.size for f in framed]
    assert [f.size for f in framed] == [sample.size for sample in dataset.samples]
    return [f.size for f in framed]


MARK = {"contributor": "Label Studio"}


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        ([EITHER], {}, [STORED]),
        ([EITHER], {"info": MARK}, [UPRIGHT]),
        ([EITHER], {"orientation": "upright", "exif": 8}, [UPRIGHT]),
        ([EITHER], {"info": MARK, "orientation": "stored"}, [STORED]),
        ([EITHER], {"size": UPRIGHT, "orientation": "stored"}, [STORED]),
        ([EITHER], {"info": MARK, "exif": 1}, [STORED]),
        ([EITHER, ONLY_UPRIGHT], {}, [UPRIGHT, UPRIGHT]),
        ([EITHER, ONLY_STORED], {"info": MARK}, [STORED, STORED]),
        ([ONLY_UPRIGHT, ONLY_STORED], {}, [UPRIGHT, STORED]),
        ([ONLY_STORED], {"size": UPRIGHT}, [STORED]),
        ([[5, 41, 20, 20]], {}, [STORED]),  # a pixel past the edge shows nothing
    ],
)
def test_the_evidence_for_an_orientation(written, options, expected, tmp_path):
    assert frames(portraits(tmp_path, written, **options)) == expected


@pytest.mark.parametrize(("exif", "flag"), [(6, "upright"), (3, "stored")])
def test_what_stays_ambiguous_names_the_flag(exif, flag, tmp_path, caplog):
    check_images(portraits(tmp_path, [EITHER], exif=exif))
    assert f"give --orientation {flag} (1.png)" in caplog.text


def test_an_answer_about_the_image_turned_another_way_is_noticed(tmp_path):
    released = ["EXIF rotation was left out, to follow the annotations"]
    for info, notes, expected in (MARK, released, True), (None, released, False), (None, [], True):
        (sample,) = portraits(tmp_path, [EITHER], info=info).samples
        assert turned_otherwise(sample, tmp_path / "1.png", notes) is expected


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_a_header_gives_the_size_that_reading_does(suffix, tmp_path):
    photo(path := tmp_path / f"a.{suffix}")
    assert read_header(path) == (read_image(path).size, 6) == (UPRIGHT, 6)
