"""Requests as Label Studio 1.23 sends them, and a stand-in for its files and tokens."""

import json

import pytest

from tests.server.helpers import CLASSES, IMAGE, Stalled, data_url, other_server

CONFIG = """<View><View><Image name="photo" value="$url"/></View>
<TextArea name="prompt" toName="photo"/>
<RectangleLabels name="box" toName="photo">
<Label value="red square" alias="R"/><Label value="green circle"/></RectangleLabels></View>"""
PROJECT, PERSONAL = "1.1767000000", "head.claims.signature"


def predict(client, *urls, context=None, config=CONFIG):
    tasks = [
        {"id": number, "project": 1, "data": {"url": url}, "annotations": [], "predictions": []}
        for number, url in enumerate(urls, 1)
    ]
    params = {"login": None, "password": None, "context": context}
    body = {"tasks": tasks, "project": PROJECT, "label_config": config, "params": params}
    return client.post("/label-studio/predict", json=body)


def set_up(client, config=CONFIG, hostname="http://localhost:8080"):
    body = {"project": PROJECT, "schema": config, "hostname": hostname, "extra_params": None}
    return client.post("/label-studio/setup", json=body | {"access_token": "legacy"})


def studio(path, headers):
    if path == "/api/token/refresh/":
        return 200, {}, json.dumps({"access": "fresh"}).encode()
    is_known = headers["Authorization"] in ("Token legacy", "Bearer fresh")
    return (200, {}, IMAGE) if is_known else (401, {}, b"{}")


def test_predictions_are_in_percent_under_the_stored_names(client, exact_locator):
    version, result = set_up(client).json()["model_version"], exact_locator.detect("demo", CLASSES)
    prediction, failed = predict(client, data_url(), data_url(b"no image")).json()["results"]
    assert failed == [] and prediction["model_version"] == version and 0 < prediction["score"] <= 1
    for region, label, box in zip(
        prediction["result"], ["R", CLASSES[1]], result.xyxy, strict=True
    ):
        value, (width, height) = region["value"], result.size
        assert (region["from_name"], region["to_name"], value["rectanglelabels"]) == (
            "box",
            "photo",
            [label],
        )
        corners = value["x"] * width / 100, (value["y"] + value["height"]) * height / 100
        assert corners == pytest.approx((box[0], box[3]), abs=1e-3)


def test_interactive_prompts(client):
    typed = {"result": [{"type": "textarea", "value": {"text": ["Green circle"]}}]}
    (prediction,) = predict(client, data_url(), context=typed).json()["results"]
    assert [each["value"]["rectanglelabels"] for each in prediction["result"]] == [["green circle"]]
    assert predict(client, data_url(), context={"result": []}).json()["results"][0]["result"] == []


@pytest.mark.parametrize("config", ["<View/>", "<View", '<!DOCTYPE a [<!ENTITY b "c">]>' + CONFIG])
def test_a_config_that_cannot_take_boxes_is_refused(client, config):
    assert set_up(client, config).status_code == 400


@pytest.mark.parametrize("key", ["", "legacy", PERSONAL])
def test_both_kinds_of_token(start, key):
    with other_server(studio) as (address, calls):
        client = start(label_studio_url=address, label_studio_key=key)
        set_up(client)
        urls = "/data/upload/1/a.png", f"{address}/data/local-files/?d=a.png", "s3://b/a.png"
        assert [len(each["result"]) for each in predict(client, *urls).json()["results"]] == [2] * 3
    assert any(path.startswith("/tasks/3/presign/") for path, _ in calls)


def test_a_refused_token_names_both_remedies(start):
    with other_server(studio) as (address, _):
        reply = predict(start(label_studio_url=address, label_studio_key="old"), "/data/a.png")
    assert reply.status_code == 400 and "personal access token" in reply.json()["detail"]


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_token_goes_to_no_other_host(start, is_listed):
    with (
        other_server(lambda *_: (200, {}, IMAGE)) as (other, strays),
        other_server(
            lambda *_: (303, {"Location": f"{other}/a", "Set-Cookie": "secret=1"}, b"")
        ) as (address, calls),
    ):
        hosts = (other.removeprefix("http://"),) * is_listed
        client = start(label_studio_url=address, label_studio_key="secret", image_hosts=hosts)
        set_up(client, hostname=other)
        for url in "/data/a.png", f"{other}/data/a.png":
            assert predict(client, url).status_code == (200 if is_listed else 400)
        for url in "/api/users/", "/data/../api/users/":
            assert predict(client, url).status_code == 400
    assert len(strays) == 2 * is_listed and "secret" not in str(strays)
    assert [headers["Authorization"] for _, headers in calls] == ["Token secret"]


def test_the_address_in_a_request_is_never_used(start):
    with other_server(studio) as (address, calls):
        set_up(client := start(), hostname=address)
        assert "--label-studio-url" in predict(client, "/data/a.png").json()["detail"]
    assert not calls


def test_a_batch_that_would_be_late_is_given_back(start, exact_locator):
    model = Stalled(exact_locator)
    client = start(lambda: model, label_studio_timeout=0.3)
    assert len(predict(client, *[data_url()] * 3).json()["results"]) == 1
    assert all(handle.cancelled() for handle in model.handles)
