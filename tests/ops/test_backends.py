"""One suite for every back end: plain JAX, each instruction set here, and others under emulation.

LA_JAX_SANITIZE=1 adds the kernels under the address and thread sanitizers.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax.formats import Format, Tensor
from la_jax.ops import compiler, native, reference
from la_jax.ops.dequantize import code_bits
from la_jax.ops.masks import per_token
from la_jax.ops.weights import Packed
from tests.ops.cases import (
    ATTENTION_SHAPES,
    GROUPED,
    MATMUL_SHAPES,
    SCALES_AT,
    attention_case,
    customary_error,
    in_int8_groups,
    in_scaled_runs,
    matmul_case,
    random_tensor,
    spread,
    uniform_tensor,
)
from tests.support import lengthy

HERE = Path(__file__).parent
CPU = jax.devices("cpu")[0]
NATIVE_FORMATS = [format for format in Format if format in native.FORMATS]
SANITIZERS = {"address": ["-fsanitize=address"], "thread": ["-fsanitize=thread"]}
NEON = pytest.param("neon", marks=() if compiler.machine() == "aarch64" else lengthy)
VNNI = pytest.param("avx_vnni", marks=lengthy)


class InProcess:
    def __init__(self, instruction_set):
        self.name = instruction_set

    def matmul(self, x, tensor, bits=16):
        return np.asarray(native.matmul(jnp.asarray(x), Packed.of(tensor, CPU), bits, self.name))

    def attention(self, *arrays, bits=16):
        return np.asarray(native.attention(*map(jnp.asarray, arrays), bits, self.name))

    def matmul_transposed(self, y, tensor):
        weight = Packed.of(tensor, CPU)
        return np.asarray(native.matmul_transposed(jnp.asarray(y), weight, self.name))

    def attention_gradients(self, *arrays):
        return native.attention_gradients(*map(jnp.asarray, arrays), self.name)


class Driven:
    def __init__(self, *command):
        self.command, self.name = command, command[-1]

    def matmul(self, x, tensor, bits=16):
        outputs, depth = tensor.shape
        sizes = 0, len(x), outputs, depth, tensor.format.gguf_id, len(tensor.data), 0, bits
        return self.run(sizes, x, tensor.data).reshape(len(x), outputs)

    def attention(self, q, k, v, visible, bits=16):
        sizes = (
            1,
            len(q),
            len(k),
            q.shape[1],
            k.shape[1],
            q.shape[2],
            0,
            32 if visible.ndim else bits,
        )
        return self.run(sizes, q, k, v, np.asarray(per_token(visible, len(q)))).reshape(q.shape)

    def matmul_transposed(self, y, tensor):
        depth, outputs = tensor.shape
        sizes = 2, len(y), outputs, depth, tensor.format.gguf_id, len(tensor.data), 0, 16
        return self.run(sizes, y, tensor.data).reshape(len(y), outputs)

    def attention_gradients(self, q, k, v, visible, of_out):
        sizes = 3, len(q), len(k), q.shape[1], k.shape[1], q.shape[2], 0, 32
        parts = np.split(self.run(sizes, q, k, v, visible, of_out), [q.size, q.size + k.size])
        return [part.reshape(x.shape) for part, x in zip(parts, (q, k, v), strict=True)]

    def run(self, sizes, *arrays):
        problem = b"".join(array.tobytes() for array in (np.array(sizes, np.int64), *arrays))
        done = subprocess.run(self.command, input=problem, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return np.frombuffer(done.stdout, np.float32)


def sources_for(machine):
    units = compiler.INSTRUCTION_SETS[machine] | {"dispatch.cc": []}
    return {compiler.SOURCES / name: own for name, own in units.items()}


def build_driver(folder, program, units, flags):
    units = units | {HERE / "driver.cc": []}

    def compile_unit(source):
        target = folder / f"{source.name}.o"
        options = [*compiler.FLAGS, *flags, *units[source], f"-I{compiler.SOURCES}"]
        subprocess.run([program, *options, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_unit, units))
    subprocess.run([program, *flags, "-pthread", *objects, "-o", folder / "driver"], check=True)
    return folder / "driver"


@pytest.fixture(scope="module", params=["avx512", "avx2", VNNI, NEON, *SANITIZERS])
def kernels(request, tmp_path_factory):
    name, here = request.param, native.support().instruction_sets
    if name in here:
        return [InProcess(name)]
    folder = tmp_path_factory.mktemp(name)
    if name in SANITIZERS:
        if not os.environ.get("LA_JAX_SANITIZE"):
            pytest.skip("set LA_JAX_SANITIZE=1 to run the kernels under the sanitizers")
        flags = [*SANITIZERS[name], "-O1"]
        driver = build_driver(folder, "c++", sources_for(compiler.machine()), flags)
        return [Driven(driver, each) for each in here]
    if name == "avx_vnni" and "avx2" in here:
        units = {HERE / "emulated_vnni.cc": compiler.INSTRUCTION_SETS["x86_64"]["avx_vnni.cc"]}
        return [Driven(build_driver(folder, "c++", units, ["-O1"]), name)]
    if name != "neon":
        pytest.skip(f"this CPU has no {name}")
    cross, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (cross and emulator):
        pytest.skip("NEON needs an Arm CPU, or qemu-aarch64 and aarch64-linux-gnu-g++")
    return [
        Driven(
            emulator,
            "-cpu",
            "max",
            build_driver(folder, cross, sources_for("aarch64"), ["-static"]),
            name,
        )
    ]


def test_the_kernels_are_built_where_they_can_be():
    if not shutil.which(os.environ.get("CXX", "c++")) or os.environ.get("LA_JAX_KERNELS") == "none":
        pytest.skip("no compiler")
    assert native.support().obstacle == ""


@pytest.mark.parametrize("format", NATIVE_FORMATS, ids=lambda format: format.name)
def test_kernel_matmul_errs_less_than_the_customary_rounding(kernels, format):
    for shape in MATMUL_SHAPES:
        x, tensor, expected = matmul_case(format, shape)
        for each in kernels:
            assert relative_error(each.matmul(x, tensor), expected) < customary_error(x, tensor)


@pytest.mark.parametrize("format", NATIVE_FORMATS, ids=lambda format: format.name)
def test_int8_matmul_is_that_of_operands_rounded_in_groups(kernels, format):
    for shape in MATMUL_SHAPES:
        x, tensor, _ = matmul_case(format, shape)
        is_grouped = format in GROUPED
        weights = tensor.values() if is_grouped else in_int8_groups(spread(tensor.values()))
        for each in kernels:
            found = each.matmul(x, tensor, bits=8)
            if len(x) <= (1 if is_grouped else 32):
                np.testing.assert_array_equal(found, each.matmul(x, tensor))
            else:
                inputs, bits = (x, code_bits(format)) if is_grouped else (spread(x), 8)
                is_avx2 = each.name == "avx2"
                rounded = in_scaled_runs(inputs, bits) if is_avx2 else in_int8_groups(inputs)
                # Ties round either way. The rounding itself comes to 5e-3 and more.
                assert relative_error(found, rounded @ weights.T) < 1e-3


@pytest.mark.parametrize("format", GROUPED, ids=str)
@pytest.mark.parametrize("byte", [0x80, 0x7F, 0xFF])
def test_int8_extremes_overflow_no_sum(kernels, format, byte):
    tensor, x = uniform_tensor(format, byte), np.float32([[-3] * 256, [3] * 256])
    for each in kernels:
        rtol = 1 / 64 if each.name == "avx2" else 1e-3  # four equal inputs share 128 there
        np.testing.assert_allclose(each.matmul(x, tensor, 8), x @ tensor.values().T, rtol=rtol)


@pytest.mark.parametrize(("bits", "bound"), [(16, 1e-3), (8, 2e-2)])
@pytest.mark.parametrize("shape", [*ATTENTION_SHAPES, (300, 401, 2, 2, 256)])
def test_integer_attention(kernels, shape, bits, bound):
    seen = np.int32(shape[1] - 2)
    q, k, v, _, expected = attention_case(shape, seen)
    k += 50  # no softmax notices what all keys share, and neither may the rounding
    k[seen:], v[seen:] = np.nan, np.nan
    for each in kernels:
        assert relative_error(each.attention(q, k, v, seen, bits=bits), expected) < bound


@pytest.mark.parametrize("bits", [16, 8])
def test_integer_attention_at_its_extremes(kernels, bits):
    q, k, v, _, _ = attention_case((200, 200, 1, 1, 72))
    q[64:], q[0], q[1] = 0, 1000 * k[150], np.nan  # padding, all on one key, and a broken query
    for each in kernels:
        out = each.attention(q, k, v, np.int32(200), bits=bits)
        np.testing.assert_allclose(out[64:], np.broadcast_to(v.mean(0), out[64:].shape), atol=1e-4)
        np.testing.assert_allclose(out[0], v[150], atol=0.03)
        assert np.isnan(out[1]).all() and np.isfinite(out[2:]).all()
        assert not each.attention(q[2:], k, v, np.int32(0), bits=bits).any()
        level = each.attention(q[2:], 0 * k, np.ones_like(v), np.int32(200), bits=bits)
        np.testing.assert_allclose(level, 1, rtol=1e-4)


@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_kernel_attention(kernels, shape):
    *inputs, expected = attention_case(shape)
    for each in kernels:
        assert relative_error(each.attention(*inputs), expected) < 2e-6


@pytest.mark.parametrize("format", NATIVE_FORMATS, ids=lambda format: format.name)
def test_transposed_matmul(kernels, format):
    for rows, outputs, depth in (1, 7, 33), (37, 811, 530), (1030, 5, 70):
        tensor = random_tensor(format, outputs, depth)
        y = np.random.default_rng(3).normal(size=(rows, outputs)).astype(np.float32)
        y[1::5] = 0
        expected = y.astype(np.float64) @ tensor.values()
        for each in kernels:
            assert relative_error(each.matmul_transposed(y, tensor), expected) < 1e-3


def test_transposed_matmul_at_its_extremes(kernels):
    weights = np.full((512, 300), -7, np.float32)
    tensor = Tensor(Format.F32, weights.shape, weights.ravel().view(np.uint8))
    y = np.float32([[1e20] * 512, [1e-20] * 512, [np.nan] * 512])
    for each in kernels:
        out = each.matmul_transposed(y, tensor)
        np.testing.assert_allclose(out, y @ weights, rtol=1e-3)


@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_attention_gradients(kernels, shape):
    q, k, v, visible, out = attention_case(shape)
    of_out = np.random.default_rng(3).normal(size=out.shape).astype(np.float32)
    visible[1::4], of_out[1::4] = 0, 0  # padding

    @jax.jit
    def gradients(*qkv):
        return jax.vjp(lambda *qkv: reference.attention(*qkv, visible, jnp.float32), *qkv)[1](
            of_out
        )

    for each in kernels:
        found = each.attention_gradients(q, k, v, visible, of_out)
        assert max(map(relative_error, found, gradients(q, k, v))) < 5e-6


@pytest.mark.parametrize("rows", [1, 5])
def test_equal_extremes_overflow_no_sum(kernels, rows):
    tensor = Tensor(Format.F32, (3, 512), np.full(3 * 512, -7, np.float32).view(np.uint8))
    x = np.full((rows, 512), 1e20, np.float32)
    for each in kernels:
        np.testing.assert_allclose(each.matmul(x, tensor), -7 * 512 * 1e20, rtol=1e-3)
        lone = np.eye(rows, 512, dtype=np.float32) * -3  # as large as a rounded input can be
        np.testing.assert_allclose(each.matmul(lone, tensor), 21, rtol=1e-3)


@pytest.mark.parametrize("format", SCALES_AT, ids=str)
@pytest.mark.parametrize("byte", [0x80, 0xFF])
def test_a_whole_input_in_one_lane_overflows_no_sum(kernels, format, byte):
    tensor = uniform_tensor(format, byte)
    if format == Format.Q6_K:
        tensor.data[192:208] = 0x80  # the largest scales
    at = np.arange(256)
    fours = at % 8 < 4
    # The channels that share a lane, in one format or instruction set or another.
    lanes = at < 4, at < 32, at < 64, fours & (at < 64), fours & (at < 128)
    for lane, value in product((*lanes, lanes[-1] & (at % 32 < 16)), (-3, 3)):
        x = np.float32([lane * value])
        for each in kernels:
            np.testing.assert_allclose(each.matmul(x, tensor), x @ tensor.values().T, rtol=1e-4)


@pytest.mark.parametrize(("rows", "bits"), [(1, 16), (5, 16), (5, 8)])
@pytest.mark.parametrize("format", [Format.Q4_K, Format.Q8_0], ids=str)
def test_zeros_stay_zero_and_nan_stays_in_its_row(kernels, format, rows, bits):
    tensor, x = random_tensor(format, 9, 512), np.zeros((rows, 512), np.float32)
    x[0, 300] = np.nan
    x[1:2, 0] = 1
    for each in kernels:
        out = each.matmul(x, tensor, bits)
        assert np.isnan(out[0]).all()
        assert np.isfinite(out[1:]).all() and (out[2:] == 0).all()


@pytest.mark.parametrize("used", [[], [1029], [0, 3, 4, 700, 1029], [*range(2, 1030)]], ids=len)
def test_rows_of_zeros_are_skipped(kernels, used):
    x, tensor, _ = matmul_case(Format.F32, (1030, 5, 70))
    tensor.data.view(np.float32)[0] = np.nan  # marks each row that was multiplied
    x[np.setdiff1d(range(len(x)), used)] = 0
    x[-1, 1:] = 0  # one value is enough to keep a row
    for each in kernels:
        out = each.matmul(x, tensor)
        assert not np.delete(out, used, axis=0).any()
        if used:
            np.testing.assert_array_equal(out[used], each.matmul(x[used], tensor))


@pytest.mark.parametrize(("format", "bits"), [(Format.Q8_0, 16), (Format.Q4_K, 8)], ids=str)
def test_a_rows_result_does_not_depend_on_the_other_rows(kernels, format, bits):
    x, tensor, _ = matmul_case(format, (700, 37, 512))
    for each in kernels:
        whole = each.matmul(x, tensor, bits)
        for rows in slice(5, 7), slice(340, 393):
            np.testing.assert_array_equal(each.matmul(x[rows], tensor, bits), whole[rows])


def test_a_mask_that_points_outside_the_cache_reads_nothing_there(kernels):
    q, k, v, visible, _ = attention_case(ATTENTION_SHAPES[1])
    wild = np.full_like(visible, [2**31 - 1, -5, 2**31 - 1])
    everything = np.full_like(visible, [len(k), 0, 0])
    for each in kernels:
        np.testing.assert_array_equal(
            each.attention(q, k, v, wild), each.attention(q, k, v, everything)
        )


def test_weights_shorter_than_their_shape_are_refused():
    if native.support().obstacle:
        pytest.skip(native.support().obstacle)
    short = Packed(jnp.zeros(34, jnp.uint8), Format.Q8_0, (4, 64))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="does not match"):
        np.asarray(native.matmul(jnp.ones((2, 64)), short, 16))


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
def test_dequantization_equals_that_of_the_gguf_package_or_numpy(format):
    tensor = random_tensor(format, 5, 768)
    decoded = jax.jit(lambda weight: weight.rows(0, 5))(Packed.of(tensor, CPU))
    np.testing.assert_array_equal(decoded, tensor.values())


@pytest.mark.parametrize(("dtype", "bound"), [(jnp.float32, 1e-6), (jnp.bfloat16, 4e-3)])
def test_portable_matmul_in_several_tiles(dtype, bound):
    x, tensor, expected = matmul_case(Format.Q5_K, (3, 1101, 2048))
    weight = Packed.of(tensor, CPU)
    forward = jax.jit(reference.matmul, static_argnums=2)(x, weight, dtype)
    backward = jax.jit(reference.matmul_transposed, static_argnums=2)(expected, weight, dtype)
    assert relative_error(forward, expected) < bound
    assert relative_error(backward, expected @ tensor.values()) < bound


@pytest.mark.parametrize(
    "shape", [ATTENTION_SHAPES[1], (301, 1001, 4, 2, 8)], ids=["whole", "tiled"]
)
@pytest.mark.parametrize(("dtype", "bound"), [(jnp.float32, 2e-6), (jnp.bfloat16, 1e-2)])
def test_portable_attention(shape, dtype, bound):
    *inputs, expected = attention_case(shape)
    out = jax.jit(reference.attention, static_argnums=4)(*inputs, dtype)
    assert relative_error(out, expected) < bound


@pytest.mark.parametrize("offset", [0, 32, 7])
def test_packing_shares_memory_at_any_alignment(offset):
    tensor = random_tensor(Format.Q8_0, 8, 64)
    room = np.zeros(len(tensor.data) + 192, np.uint8)
    start = 64 - room.ctypes.data % 64 + offset
    view = room[start : start + len(tensor.data)]
    view[:] = tensor.data
    packed = Packed.of(Tensor(tensor.format, tensor.shape, view), CPU)
    assert packed.data.unsafe_buffer_pointer() + packed.skip == view.ctypes.data
    np.testing.assert_array_equal(packed.rows(0, 8), tensor.values())
