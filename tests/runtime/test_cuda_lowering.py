"""The full-size programs lower for CUDA with nothing in them that needs the CPU."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from benchmarks import seeded, shapes
from la_jax.checkpoints.names import tensor_table
from la_jax.errors import OptionError
from la_jax.formats import Format, Tensor
from la_jax.loading import choose_forms, narrowed
from la_jax.ops import devices
from la_jax.ops.api import attention
from tests.support import lengthy

CONFIG = seeded.real_config()
PORTABLE_CALLS = {"mhlo.topk", "stablehlo.dynamic_top_k", "mhlo.erf", "cu_threefry2x32_ffi"}


def cuda_text(program, arguments, **details):
    return jax.export.export(program, platforms=["cuda"], **details)(*arguments).mlir_module()


@pytest.mark.parametrize("kind", [Format.Q4_K, None], ids=["packed", "widened"])
@lengthy
def test_bfloat16_programs(kind):
    config = CONFIG.with_backend("bfloat16")
    for stage in shapes.stages(
        config, shapes.param_shapes(config, kind, narrowed=True), 1024
    ).values():
        text = cuda_text(*stage)
        assert set(re.findall(r"custom_call @([\w.$]+)", text)) <= PORTABLE_CALLS
        products = re.findall(r"stablehlo.dot_general .*", text)
        assert products
        assert all(re.search(r"xbf16>, tensor<\S*xbf16>\) -> tensor<\S*xf32>", p) for p in products)


@lengthy
def test_exact_programs_switch_tf32_off():
    for stage in shapes.stages(CONFIG, shapes.param_shapes(CONFIG, Format.Q8_0), 1024).values():
        products = re.findall(r"stablehlo.dot_general .*", cuda_text(*stage))
        assert products
        assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("visible", [(), (128, 3)], ids=["a count", "a mask"])
def test_cudnn_attention_traces_in_a_training_batch(monkeypatch, visible):
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 90800)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(jax_cudnn, "is_cuda_compute_capability_equal", lambda _: False)

    def loss(x, visible):
        return jax.vmap(lambda x, row: attention(x, x, x, row, "cudnn"))(x, visible).sum()

    x, visible = np.zeros((3, 128, 4, 64), np.float32), np.ones((3, *visible), np.int32)
    assert "dot_product_attention_fwd" in str(jax.make_jaxpr(jax.value_and_grad(loss))(x, visible))


@pytest.mark.parametrize(
    ("kind", "gigabytes", "repacks", "form"),
    [
        (Format.Q4_K, 18, True, "widened"),
        (Format.Q4_K, 6, True, "repacked"),
        (Format.Q4_K, 6, False, "packed"),
        (Format.Q5_K, 10, True, "repacked"),
        (Format.Q5_K, 6, True, "packed"),  # which is smaller
    ],
    ids=str,
)
def test_a_cards_memory_decides_the_form_of_the_weights(kind, gigabytes, repacks, form):
    entries = (entry for entry in tensor_table(CONFIG) if len(entry.shape) == 2)
    stored = {entry.path: shapes.packed_shape(entry, kind, narrowed=True) for entry in entries}
    forms = choose_forms(CONFIG.with_backend("bfloat16"), stored, "gpu", gigabytes * 2**30, repacks)
    assert forms["language/layer_0/mlp/up/weight"] == forms["language/head/weight"] == form
    assert forms["language/embedding"] != "repacked"


def test_q4_k_fits_a_6_gb_card():
    packed = jax.tree.leaves(shapes.param_shapes(CONFIG, Format.Q4_K, narrowed=True))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in packed) < 3.5e9


@pytest.mark.parametrize(("value", "kind"), [(1.5, Format.BF16), (1.0001, Format.F32)])
def test_float32_is_narrowed_only_without_loss(value, kind):
    tensor = Tensor(Format.F32, (1, 2), np.array([-2, value], np.float32).view(np.uint8))
    assert narrowed(tensor).format == kind
    np.testing.assert_array_equal(narrowed(tensor).values(), tensor.values())


@pytest.mark.parametrize(
    ("capability", "cudnn_works", "backend"),
    [("7.5", True, "reference"), ("8.9", False, "bfloat16"), ("12.0", True, "cudnn")],
)
def test_the_back_end_follows_the_card(monkeypatch, caplog, capability, cudnn_works, backend):
    card = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability)
    monkeypatch.setattr(devices.cudnn, "works", lambda *_: cudnn_works)
    config = devices.choose_backends(CONFIG, card, "tuned", "exact")
    assert (config.language.backend, config.vision.backend) == (backend, "reference")
    assert ("no bfloat16" in caplog.text) == (backend == "reference")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("gpu:9", "cuda extra|number"), ("cpu:99", "number"), ("npu", "auto, cpu, gpu")],
)
def test_a_missing_device_is_named(name, remedy):
    with pytest.raises(OptionError, match=remedy):
        devices.find_devices(name)
