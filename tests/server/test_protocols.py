"""Each protocol gives the model's own answer, in its own shape."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from PIL import Image

from la_jax import cvat, demo, prepare, prompts
from la_jax.processing.images import oriented
from tests.server.helpers import CLASSES, IMAGE, data_url, detect, events
from tests.support import lengthy

PROMPT = prompts.detect(CLASSES).text


@pytest.fixture(scope="module")
def expected(exact_locator):
    return exact_locator.detect("demo", CLASSES).to_dict()["detections"]


def test_detect_takes_json_or_a_form(client, expected):
    form = client.post(
        "/v1/detect", files={"file": IMAGE}, data={"classes": CLASSES, "min_score": 0.1}
    )
    for reply in detect(client), form:
        assert reply.json()["detections"] == expected and len(expected) == 2
    assert detect(client, min_score=1).json()["detections"] == []
    described = client.get("/openapi.json").json()["paths"]["/v1/detect"]["post"]["requestBody"]
    assert "tile" in described["content"]["multipart/form-data"]["schema"]["properties"]


@lengthy
def test_tiles_and_several_queries(client, exact_locator):
    tiled = exact_locator.detect("demo", CLASSES, tile=(112, 112)).to_dict()
    assert detect(client, tile="112x112").json()["detections"] == tiled["detections"]
    record = detect(client, classes=None, task="point", query=CLASSES).json()
    assert [(each["query"], each["label"]) for each in record["points"]] == list(enumerate(CLASSES))


def test_a_stream_ends_with_the_whole_answer(client, expected):
    found = events(detect(client, stream=True))
    assert (found[0]["stage"], found[-1]["stage"]) == ("waiting", "done")
    for event in found:
        so_far = event["result"]["detections"] if event["result"] else []
        assert so_far == expected[: len(so_far)]
    assert so_far == expected


@lengthy
def test_the_map_is_the_explanations(client, expected, exact_locator):
    body = {
        "image": data_url(),
        "classes": CLASSES,
        "label": CLASSES[1],
        "place": expected[1]["box"],
    }
    heatmap = client.post("/v1/attention", json=body).json()["heatmap"]
    own = exact_locator.explain("demo", prompts.detect(CLASSES)).heatmap(1)
    np.testing.assert_allclose(heatmap, own, atol=1e-5)
    assert client.post("/v1/attention", json=body | {"label": CLASSES[0]}).status_code == 400


def chat(client, *images, text=PROMPT, **options):
    api = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="any", max_retries=0)
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(each)}} for each in images or [IMAGE]
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]
    return api.chat.completions.create(
        model=api.models.list().data[0].id, messages=messages, **options
    )


def test_openais_client(client, exact_locator):
    result = exact_locator.ask("demo", PROMPT)
    tokens = len(prepare(exact_locator.config, exact_locator.tokenizer, "demo", PROMPT).token_ids)
    reply = chat(
        client, n=1, stop=None, user="me", extra_body={"skip_special_tokens": False, "top_k": -1}
    )
    *chunks, last, usage = chat(client, stream=True, stream_options={"include_usage": True})
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert reply.choices[0].message.content == streamed == result.answer.removesuffix("<|im_end|>")
    for choice, counts in (reply.choices[0], reply.usage), (last.choices[0], usage.usage):
        assert (choice.finish_reason, choice.detections) == ("stop", result.to_dict()["detections"])
        assert (counts.prompt_tokens, counts.completion_tokens) == (tokens, len(result.token_ids))
    assert chat(client, max_completion_tokens=3).choices[0].finish_reason == "length"


@lengthy
def test_twelve_threads_get_asks_answers(client, exact_locator):
    images = [(demo.SCENES / f"{n:02}.png").read_bytes() for n in (0, 1, 2, 7)] * 3

    def answer(number):
        reply = chat(client, images[number], stream=bool(number % 2))
        if number % 2:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        answers = [text + "<|im_end|>" for text in pool.map(answer, range(12))]
    assert answers == [exact_locator.ask(image, PROMPT).answer for image in images]
    both = chat(client, *images[:2], max_tokens=24).choices[0].message.content
    assert exact_locator.ask(images[:2], PROMPT, max_new_tokens=24).answer.startswith(both)


@pytest.mark.parametrize(
    "option",
    [
        {"n": 2},
        {"stop": "x"},
        {"logprobs": True},
        {"frequency_penalty": 1},
        {"extra_body": {"min_p": 0.1}},
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(client, option):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **option)
    assert refusal.value.param == next(iter(option.get("extra_body", option)))


def test_localai_gets_the_original_images_pixels(client, exact_locator):
    body = {"image": data_url().partition(",")[2], "prompt": PROMPT, "model": "any"}
    found = client.post("/v1/detection", json=body).json()["detections"]
    corners = [(d["x"], d["y"], d["x"] + d["width"], d["y"] + d["height"]) for d in found]
    np.testing.assert_allclose(corners, exact_locator.ask("demo", PROMPT).xyxy, atol=1e-3)
    assert [each["class_name"] for each in found] == CLASSES and 0.5 < found[0]["confidence"] < 1
    assert client.post("/v1/detection", json=body | {"threshold": 1}).json() == {"detections": []}
    assert client.post("/v1/detection", json={"image": "?"}).json()["error"]["code"] == 400


def test_anylabeling(client, expected):
    (model,) = client.get("/anylabeling/v1/models").json()["data"].values()
    assert all("active_widgets" in task for task in model["available_tasks"])
    params = {"conf_threshold": 0.0, "iou_threshold": 0.0, "epsilon_factor": 0.001}
    body = {"model": "locateanything", "image": data_url()}
    typed = {"text_prompt": "red square. green circle, red square", "current_task": "detection"}
    reply = client.post("/anylabeling/v1/predict", json=body | {"params": params | typed}).json()
    for shape, box in zip(reply["data"]["shapes"], expected, strict=True):
        x1, y1, x2, y2 = box["box"]
        assert shape["points"] == [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]
        assert (shape["label"], shape["score"]) == (box["label"], box["score"])
    refusal = client.post("/anylabeling/v1/predict", json=body | {"params": params})
    assert (refusal.status_code, refusal.json()["success"]) == (400, False)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_anylabeling_gets_a_rotated_photos_stored_pixels(client, orientation):
    exif, upright = Image.Exif(), Image.open(demo.SAMPLE).convert("RGB")
    exif[0x112], stored = orientation, oriented(upright, {6: 8, 8: 6}.get(orientation, orientation))
    stored.save(file := io.BytesIO(), "PNG", exif=exif)
    body = {"image": data_url(file.getvalue()), "params": {"text_prompt": "red square"}}
    (shape,) = client.post("/anylabeling/v1/predict", json=body).json()["data"]["shapes"]
    inside = np.array(stored.crop((*shape["points"][0], *shape["points"][2])))
    assert (inside[..., 1] < 100).mean() > 0.9


def test_cvats_function(expected, monkeypatch):
    sdk = SimpleNamespace(
        DetectionFunctionSpec=dict, label_spec=lambda *a: a, rectangle=lambda *a: a
    )
    monkeypatch.setitem(sys.modules, "cvat_sdk", SimpleNamespace(auto_annotation=sdk))
    monkeypatch.setitem(sys.modules, "cvat_sdk.auto_annotation", sdk)
    function = cvat.create(classes="red square, green circle", model="demo", precision="exact")
    assert function.spec == {"labels": [("red square", 0), ("green circle", 1)]}
    found = function.detect(SimpleNamespace(conf_threshold=None), Image.open(io.BytesIO(IMAGE)))
    assert [number for number, _ in found] == [0, 1]
    np.testing.assert_allclose([box for _, box in found], [e["box"] for e in expected], atol=1e-3)
