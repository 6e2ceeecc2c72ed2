"""The real huggingface_hub, talking to a Hub of our own on the loopback interface."""

import pytest

from la_jax.checkpoints import open_checkpoint
from tests.checkpoints.helpers import MODEL, SPLIT, assert_same_model, refusal
from tests.checkpoints.mock_hub import COMMITS, FOLDER, set_offline


def test_a_folder_is_fetched_without_code_or_media(hub):
    checkpoint = open_checkpoint("org/folder")
    assert hub.asked_for == FOLDER.keys() - {"tokenizer_config.json"}
    assert all(path.is_symlink() for path in checkpoint.files)
    assert_same_model(checkpoint, open_checkpoint(MODEL))


def test_another_model_is_refused_before_its_weights_are_fetched(hub):
    assert "model_type = 'llama'" in refusal("org/other")
    assert hub.asked_for == {"config.json"}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/cpp", ["la-q8_0.gguf"]),
        ("org/cpp:Q4_K", ["la-q4_k.gguf"]),
        ("org/cpp:la-f16.gguf", ["la-f16.gguf"]),
        ("org/cpp/la-f16.gguf", ["la-f16.gguf"]),
        ("org/nested", ["files/la-q4_k.gguf"]),
        ("org/nested/files/la-q4_k.gguf", ["files/la-q4_k.gguf"]),
        ("org/llama:q4_k", ["LA-Q4_K_M.gguf", "mmproj-LA-BF16.gguf"]),
        ("org/llama:bf16", ["LA-BF16.gguf", "mmproj-LA-BF16.gguf"]),
    ],
)
def test_only_the_chosen_files_are_fetched(hub, name, files):
    snapshot = f"snapshots/{COMMITS['main']}/"
    assert [path.as_posix().split(snapshot)[1] for path in open_checkpoint(name).files] == files
    assert hub.asked_for == set(files)


def test_mmproj_may_be_local_or_in_the_repository(hub):
    assert open_checkpoint("org/llama:bf16", SPLIT).files[1] == SPLIT
    open_checkpoint("org/llama:bf16", "mmproj-LA-F16.gguf")
    assert hub.asked_for == {"LA-BF16.gguf", "mmproj-LA-F16.gguf"}


def test_revisions(hub):
    for name, revision in ("org/cpp:q4_k@v1", None), ("org/cpp", "v1"), ("org/cpp", COMMITS["v1"]):
        assert open_checkpoint(name, revision=revision).files[0].parent.name == COMMITS["v1"]
    assert "disagree" in refusal("org/cpp@v1", revision="main")


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "cannot be reached"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, cause):
    names = ["org/folder", "org/cpp:q4_k@v1", "org/llama:q4_k", f"org/nested@{COMMITS['v1']}"]
    online = [open_checkpoint(name).files for name in names]
    hub.is_down = True
    set_offline(monkeypatch, cause == "HF_HUB_OFFLINE")
    assert [open_checkpoint(name).files for name in names] == online
    online[0][0].unlink()  # as an interrupted download leaves it
    for name in ("org/folder", "org/cpp:q8_0@v1", "org/cpp:q4_k", "org/new"):
        message = refusal(name)
        assert cause in message
        assert "local checkpoint" in message
        assert "--model demo" in message


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("models/typo", "the Hub has no public models/typo"),
        ("org/gated", "is gated"),
        ("org/busy", "HTTP 429"),
        ("org/disabled", "has been disabled"),
        ("org/cpp@v9", "no revision 'v9'"),
        ("org/a--b", "no valid Hub id"),
        ("org/cpp:q2_k", "put one of la-f16.gguf, la-q4_k.gguf, la-q8_0.gguf"),
        ("org/llama:f16", "no file for 'f16'"),
        ("org/llama", "no default model"),
        ("org/folder:q8_0", "no file for 'q8_0'"),
    ],
)
def test_refusals_allow_for_a_mistyped_path(hub, name, cause):
    message = refusal(name)
    assert message.startswith(f"There is no file or folder {name!r}, and ") == (":" not in name)
    assert name in message
    assert cause in message


def test_a_damaged_cache_is_named_when_the_hub_is_down(hub):
    (file,) = open_checkpoint("org/cpp").files
    file.write_bytes(b"")
    hub.is_down = True
    assert f"(the cached {file} is empty): check the network" in refusal("org/cpp")


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert "set HF_HUB_CACHE" in refusal("org/cpp")
