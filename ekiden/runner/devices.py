"""Finding the devices that the config names. An accelerator never falls back to the CPU."""

import os
import pkgutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import jax

from ekiden.core.errors import EkidenError
from ekiden.core.settings import Hardware

_TPU_KINDS: dict[Hardware, str] = {"tpu-v5e": "TPU v5 lite", "tpu-v6e": "TPU v6 lite", "tpu-v7": "TPU7x"}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR = "0x1ae0"
_TPU_PRODUCTS = frozenset({"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"})  # v3 to v7
_GPU_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
_TPU_KERNEL_FLAG = "--xla_tpu_use_dynamic_smem_negotiation"


def claim_devices(hardware: Hardware, count: int) -> list[jax.Device]:
    """Call once, before anything else uses JAX.

    JAX is asked for an accelerator only once its chips and its runtime have been seen, because the
    TPU runtime's start-up waits on a cloud's metadata server.
    """
    if hardware == "auto" and _has_tpu_chips():
        devices = _tpus(hardware)
    elif hardware == "gpu" or (hardware == "auto" and _has_gpu() and _has_cuda_plugin()):
        devices = _gpus(hardware)
    elif hardware in ("auto", "cpu"):
        devices = _cpus(count)
    else:
        devices = _tpus(hardware)
    if len(devices) < count:
        raise EkidenError(
            f"This worker needs {count} devices, but JAX has {len(devices)} ({devices[0].device_kind}). "
            "Lower tensor_parallel or data_parallel."
        )
    return devices[:count]


def hardware_of(device: jax.Device) -> Hardware:
    """The profile that suits a device. An unlisted TPU starts from v6e's, and corrects it as it runs."""
    if device.platform != "tpu":
        return "cpu" if device.platform == "cpu" else "gpu"
    return next((name for name, kind in _TPU_KINDS.items() if kind == device.device_kind), "tpu-v6e")


def _cpus(count: int) -> list[jax.Device]:
    jax.config.update("jax_platforms", "cpu")
    with suppress(RuntimeError):  # JAX has started already, and its devices are what there is
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices("cpu")


def _gpus(hardware: Hardware) -> list[jax.Device]:
    if not (_has_gpu() and _has_cuda_plugin()):
        raise EkidenError(
            "hardware is gpu, which needs an NVIDIA GPU with its driver, and `pip install 'jax[cuda13]'`. "
            f"This host has no {'CUDA plugin for JAX' if _has_gpu() else 'such GPU'}."
        )
    return _start("cuda", hardware)


def _tpus(hardware: Hardware) -> list[jax.Device]:
    if not _has_tpu_chips():
        raise EkidenError(
            f"hardware is {hardware}, but this host has no TPU chips. "
            "Run on a TPU host with `ekiden[tpu]` installed, or set `hardware: cpu`."
        )
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise EkidenError(
            "This host has TPU chips, but JAX cannot use them without libtpu. "
            "Install `ekiden[tpu]` on Python 3.12 or later, or set `hardware: cpu`."
        )
    if _TPU_KERNEL_FLAG not in (flags := os.environ.get("LIBTPU_INIT_ARGS", "")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {_TPU_KERNEL_FLAG}=true"
    devices = _start("tpu", hardware)
    if hardware != "auto" and devices[0].device_kind != _TPU_KINDS[hardware]:
        raise EkidenError(f"hardware is {hardware}, but this host's chips are {devices[0].device_kind}.")
    return devices


def _start(platform: str, hardware: Hardware) -> list[jax.Device]:
    jax.config.update("jax_platforms", f"{platform},cpu")
    try:
        return jax.devices(platform)
    except RuntimeError as error:
        raise EkidenError(
            f"hardware is {hardware}, but JAX cannot start its {platform} backend. Another process may hold "
            f"the chips, or the installed runtime may not suit them. JAX said: {error}"
        ) from error


def _has_tpu_chips() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _GOOGLE_VENDOR
        and (device / "device").read_text().strip() in _TPU_PRODUCTS
        for device in _PCI_DEVICES.glob("*")
    )


def _has_gpu() -> bool:
    return any(path.exists() for path in _GPU_FILES)


def _has_cuda_plugin() -> bool:
    plugins = find_spec("jax_plugins")
    folders = plugins.submodule_search_locations if plugins else []
    return any("cuda" in module.name for module in pkgutil.iter_modules(folders))
