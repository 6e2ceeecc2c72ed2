"""Which devices run the model, and on which back end."""

import logging
import os
import re
from functools import cache

import jax

from la_jax.config import Backend, Config, Precision, check_choice
from la_jax.errors import LaJaxError, OptionError, install_extra
from la_jax.ops import cudnn, native
from la_jax.ops.pins import kernels_match

log = logging.getLogger(__name__)

Devices = tuple[jax.Device, ...]


def find_devices(name: str | jax.Device) -> Devices:
    """This process's devices for `auto`, `cpu`, `gpu`, `tpu`, or one of them, as in `gpu:1`."""
    refuse_forked_child()
    if isinstance(name, jax.Device):
        return (name,)
    platform, _, number = str(name).lower().replace("cuda", "gpu").partition(":")
    check_choice("device", platform, ("auto", "cpu", "gpu", "tpu"))
    _start_jax(platform)
    try:
        devices = jax.local_devices(backend=None if platform == "auto" else platform)
    except RuntimeError as error:
        remedy = f"{install_extra('tpu' if platform == 'tpu' else 'cuda')} or use the device cpu"
        if allowed := jax.config.values["jax_platforms"]:
            remedy = f"JAX_PLATFORMS is {allowed!r}, so unset that"
        raise OptionError(f"JAX finds no {platform} device: {remedy}.") from error
    if not number:
        return tuple(devices)
    check_choice("the device's number", number, tuple(map(str, range(len(devices)))))
    return (devices[int(number)],)


def _start_jax(platform: str) -> None:
    """JAX starts all of its platforms at once, so one that fails takes the CPU with it."""
    try:
        jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # the second if it skipped every platform
        if platform == "cpu":
            jax.config.update("jax_platforms", "cpu")
            return
        allowed = jax.config.values["jax_platforms"]
        # JAX ends with advice of its own, in brackets.
        reason = re.sub(r" \((set JAX_PLATFORMS|you may need).*", "", " ".join(str(error).split()))
        reason = reason.rstrip(".") or "it finds no such device"
        remedy = (
            f"unset JAX_PLATFORMS, which is {allowed!r}" if allowed else "mend the driver or plugin"
        )
        raise OptionError(
            f"JAX cannot start ({reason}): {remedy}, or use the device cpu (JAX_PLATFORMS=cpu)."
        ) from error


def refuse_forked_child() -> None:
    """A forked child has none of JAX's threads, and would wait for them for ever."""
    if os.getpid() != _process_that_started_jax():
        raise LaJaxError(
            "JAX cannot run in a process that was forked after it started: "
            'use multiprocessing.get_context("spawn"), and load the model in the child.'
        )


@cache
def _process_that_started_jax() -> int:
    return os.getpid()


def choose_backends(
    config: Config, device: jax.Device, precision: Precision, vision_precision: Precision
) -> Config:
    wanted = {precision, vision_precision}
    tuned = "reference" if wanted == {"exact"} else _tuned(config, device)
    int8: Backend = "int8" if tuned == "native" else tuned
    if "int8" in wanted and int8 != "int8":
        log.warning("int8 needs the native CPU kernels, so this runs as tuned.")
    backends: dict[Precision, Backend] = {"tuned": tuned, "int8": int8, "exact": "reference"}
    return config.with_backend(backends[precision], backends[vision_precision])


def describe(config: Config, devices: Devices) -> str:
    """For people: such as "native kernels (avx2) on cpu"."""

    def name(backend: Backend) -> str:
        if backend in native.BITS:
            int8 = ", int8" if backend == "int8" else ""
            return f"native kernels ({native.support().instruction_sets[0]}{int8})"
        return {"reference": "float32", "cudnn": "bfloat16 with cuDNN"}.get(backend, backend)

    language, vision = name(config.language.backend), name(config.vision.backend)
    both = language if vision == language else f"{language}, vision in {vision},"
    several = f"{len(devices)} x " if len(devices) > 1 else ""
    has_kernels = {config.language.backend, config.vision.backend} - {"reference", "bfloat16"}
    edited = [each for each in ("matmul", "attention") if has_kernels and not kernels_match(each)]
    but = f", but the edited {' and '.join(edited)} in plain JAX" if edited else ""
    return f"{both} on {several}{devices[0].device_kind}{but}"


def free_bytes(device: jax.Device) -> int:
    """What JAX may still allocate there; 0 if the device does not say."""
    stats = device.memory_stats() or {}
    return int(stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0))


def compute_capability(device: jax.Device) -> float | None:
    """None unless it is one of NVIDIA's cards."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability.replace(".", "").isdecimal() else None


def _tuned(config: Config, device: jax.Device) -> Backend:
    if device.platform == "cpu":
        if not (obstacle := native.support().obstacle):
            return "native"
        log.warning(
            "Running in plain JAX, several times slower, without the native kernels: %s.", obstacle
        )
        return "reference"
    if (capability := compute_capability(device)) is None:
        return "bfloat16"
    if capability < 8:
        log.warning("%s has no bfloat16: using float32 and tiled attention.", device.device_kind)
        return "reference"
    vision, language = config.vision, config.language
    fused = cudnn.works(device, vision.heads, vision.heads, vision.head_size) and cudnn.works(
        device, language.heads, language.kv_heads, language.head_size
    )
    return "cudnn" if fused else "bfloat16"
