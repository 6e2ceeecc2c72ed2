import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from la_jax import Config, Locator, check, demo, prompts
from la_jax.checking import answers, arithmetic
from la_jax.checking.report import Finding, Part, Report, anonymous
from la_jax.formats import Format
from la_jax.ops import api, native
from la_jax.ops.weights import Packed
from la_jax.processing.images import read_image
from tests.support import ROOT, lengthy, reference, slow

needs_kernels = pytest.mark.skipif(bool(native.support().obstacle), reason="no native kernels")

BROKEN_ATTENTION = """
import runpy
from la_jax.ops import native

def attention(q, k, v, mask, *others, kernel=native.attention):
    # Only the tower's, whose mask is a scalar: it mixes up the heads' values.
    return kernel(q, k, v if mask.ndim else v[:, ::-1], mask, *others)

native.attention = attention
runpy.run_module("la_jax.check", run_name="__main__")
"""


def verdicts(report):
    lines = re.findall(r"^(ok|FAILED|skipped|timed) +(.+?)  ", report, re.MULTILINE)
    return {name: verdict for verdict, name in lines}


@slow
def test_the_demo_model_passes_and_a_broken_kernel_does_not(capsys):
    """One test, so that the second run finds most of its programs in the cache."""
    assert check.main(["--model", str(demo.MODEL)]) == 0
    report, progress = capsys.readouterr()
    healthy = verdicts(report)
    assert [*healthy.values()] == [*["ok"] * 10, "skipped", "timed"]
    assert "jaxlib" in report and "on cpu" in report and "12 of 12" in progress
    assert str(ROOT) not in report
    if native.support().obstacle:
        pytest.skip("no native kernels to break")

    command = [sys.executable, "-c", BROKEN_ATTENTION, "--model", "demo"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    broken = ["vision attention", "vision tower", "demo model's boxes"]
    assert verdicts(done.stdout) == healthy | dict.fromkeys(broken, "FAILED")
    assert done.returncode == 1 and "Traceback" not in done.stderr


@needs_kernels
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_fault_in_one_of_the_matmul_kernels_is_named(tuned_locator, monkeypatch, factor):
    def matmul(x, *others):
        return native.matmul(x, *others) * (factor if len(x) == 1 else 1)

    monkeypatch.setattr(api, "native", SimpleNamespace(**vars(native) | {"matmul": matmul}))
    params = tuned_locator.params | {
        "language": {"head": {"weight": tuned_locator.params["language"]["embedding"]}}
    }
    finding = dict(arithmetic.operation_parts(tuned_locator.config, params))["language matmuls"]()
    assert finding.verdict == "FAILED" and "head/weight (BF16) with one token" in finding.text


def run_stage(name, locator):
    parts = arithmetic.stage_parts(locator, read_image(demo.SAMPLE), prompts.detect("red square"))
    return dict(parts)[name]()


@lengthy
def test_a_deep_model_runs_exact_a_layer_at_a_time(tuned_locator, monkeypatch):
    whole = run_stage("projector", tuned_locator)
    monkeypatch.setattr(arithmetic, "_FEW_LAYERS", 0)
    assert run_stage("projector", tuned_locator) == whole


def test_a_damaged_weight_fails_even_with_exact(exact_locator):
    params, projector = exact_locator.params, exact_locator.params["projector"]
    norm = projector["norm"] | {"bias": jnp.full_like(projector["norm"]["bias"], jnp.nan)}
    damaged = exact_locator.with_params(params | {"projector": projector | {"norm": norm}})
    assert run_stage("projector", damaged) == ("FAILED", "NaN or infinity, even with exact")


def real_model_that_answers(shift, kind=Format.Q8_0, max_side=None):
    labels, boxes = zip(*answers.PUBLISHED.boxes, strict=True)
    xyxy = (np.array(boxes) + shift) * 448 / 1000
    result = SimpleNamespace(labels=list(labels), xyxy=xyxy, size=(448, 448), answer="<box>")
    config = Config.locate_anything_3b()
    return SimpleNamespace(
        config=replace(config, vision=replace(config.vision, max_side=max_side)),
        params={"weight": Packed(np.zeros(0, np.uint8), kind, (0, 0))},
        detect=lambda *_, **__: result,
    )


@pytest.mark.parametrize(
    "model, verdict",
    [
        (real_model_that_answers(2), "ok"),
        (real_model_that_answers(-3), "FAILED"),
        (real_model_that_answers(3, Format.Q4_K), "ok"),
        (real_model_that_answers(21, Format.Q4_K), "FAILED"),
        (real_model_that_answers(21, max_side=224), "skipped"),
    ],
)
def test_the_published_boxes_are_compared_on_their_image_alone(model, verdict):
    assert answers.published_boxes(model, read_image(demo.SAMPLE)).verdict == "skipped"
    cats = read_image(reference("photos/cats_448.png"))
    assert answers.published_boxes(model, cats).verdict == verdict


def test_a_part_that_raises_hides_no_other(monkeypatch, capsys):
    def crash():
        raise RuntimeError("RESOURCE_EXHAUSTED:\n" + "HLO " * 1000)

    parts = [Part("first", crash), Part("second", lambda: Finding("ok", "fine"))]
    monkeypatch.setattr(check, "_parts", lambda *_: parts)
    assert check.main(["--model", "demo"]) == 1
    report = capsys.readouterr().out
    assert verdicts(report) == {"first": "FAILED", "second": "ok"}
    assert "RuntimeError: RESOURCE_EXHAUSTED" in report and len(report) < 1500


def test_ctrl_c_leaves_the_report_so_far(monkeypatch, capsys):
    def hang():
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "_parts", lambda *_: [Part("slow part", hang)])
    assert check.main(["--model", "demo"]) == 130
    assert verdicts(capsys.readouterr().out) == {"slow part": "FAILED"}


def test_a_model_that_does_not_load_gets_one_line_and_the_versions(tmp_path, capsys):
    assert check.main(["--model", str(tmp_path / "absent.gguf")]) == 1
    report, errors = capsys.readouterr()
    assert verdicts(report) == {"loading": "FAILED"} and "jaxlib" in report
    assert errors.startswith("error: ") and errors.count("\n") == 1
    assert "absent.gguf" in report and str(tmp_path) not in report + errors


def test_a_missing_image_is_refused_before_the_model_is_fetched(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Locator, "load", lambda *_, **__: pytest.fail("it loaded the model"))
    assert check.main(["--image", str(tmp_path / "absent.png")]) == 1
    report, errors = capsys.readouterr()
    assert not report and "absent.png" in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    "text, told",
    [
        ("/home/Ann Lee/models/a.gguf is damaged", ".../a.gguf is damaged"),
        ("--xla_dump_to=/scratch/ann/dump", "--xla_dump_to=.../dump"),
        ("Bearer s3cret, or hf_" + "a" * 34, "Bearer ***, or ***"),
        ("http://ann:pw@proxy/a/b?Signature=x failed", "http://***@proxy/a/b?*** failed"),
        ("owner/name: <ref>cat</ref><box><7></box>", "owner/name: <ref>cat</ref><box><7></box>"),
    ],
)
def test_the_report_names_no_user_and_no_secret(monkeypatch, text, told):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    report = Report()
    report.facts["set"] = text
    assert anonymous(text) == told and told in str(report)
