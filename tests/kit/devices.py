"""The device that ranks run on: the CPU, the test device in tests/device/plugin, or a real one.

The variable TEST_DEVICE names it. Paddle loads plugins when it is imported, so this module imports it late.
"""

import ctypes
import functools
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata, util
from pathlib import Path

EMULATED = "mlu"  # the name under which Paddle knows the test device
KIND = os.environ.get("TEST_DEVICE", "cpu")
IS_EMULATED = KIND == EMULATED
BACKEND = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}.get(KIND, "xccl")
UNLIMITED = 1 << 62
_LIBRARY = "libtest_device.so"


def is_paddle_2():
    return metadata.version("paddlepaddle").startswith("2.")


def build_plugin(folder):
    """Compile the test device into `folder`, and make Paddle load it when it is imported."""
    paddle = Path(util.find_spec("paddle").origin).parent
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-o", Path(folder, _LIBRARY)]
    command += [Path(__file__).parents[1] / "device/plugin/plugin.cc", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    command += ["-DPADDLE_WITH_CUSTOM_KERNEL", f"-I{paddle}/include", f"-I{paddle}/include/third_party"]
    linked = [f"-L{paddle}/libs", "-l:libphi_core.so", "-l:libcommon.so", f"-Wl,-rpath,{paddle}/libs"]
    subprocess.run(command + (["-DPADDLE_2"] if is_paddle_2() else linked), check=True)
    os.environ["CUSTOM_DEVICE_ROOT"] = str(folder)


@functools.cache
def plugin():
    """Return the test device's controls, which plugin.cc lists."""
    library = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], _LIBRARY)))
    library.set_copy_cost.argtypes, library.set_allowance.argtypes = [ctypes.c_long] * 2, [ctypes.c_long]
    for counter in (library.count_blocking_bytes, library.count_background_bytes, library.count_stray_queries):
        counter.restype = ctypes.c_long
    return library


def count():
    """Return how many devices of this kind there are."""
    import paddle

    if KIND == "gpu":
        return paddle.device.cuda.device_count()
    if KIND == "xpu":
        return paddle.base.core.get_xpu_device_count()
    return paddle.base.core.get_custom_device_count(KIND)


def run_as_rank(rank, work, mail):
    """Return what `work()` returns on the device that has the rank's number."""
    if KIND == "cpu":
        return work()
    mail.mkdir(exist_ok=True)
    # Paddle makes contexts only for the listed devices, and computes on the first.
    listed = ",".join(map(str, sorted(range(count()), key=lambda other: other != rank)))
    os.environ.update({f"FLAGS_selected_{KIND}s": listed, "PADDLE_XCCL_BACKEND": KIND, "TEST_DEVICE_MAIL": str(mail)})
    if IS_EMULATED and not os.environ.get("TEST_DEVICE_SPAWN"):
        return _run_here(rank, work)
    # A real device's driver does not survive a fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_run_here, rank, work).result()


def _run_here(rank, work):
    import paddle
    from paddle.distributed import parallel

    multiprocessing.set_start_method("fork", force=True)  # for loaders, as in a script
    parallel._global_parallel_env = None  # Paddle may have read the environment already
    paddle.set_device(f"{KIND}:{rank}")
    if IS_EMULATED:
        _complete_emulation()
    result = work()
    paddle.device.synchronize()
    return result


def _complete_emulation():
    """Give Paddle what a real device has and the plugin lacks."""
    import paddle
    from paddle.distributed.fleet.utils import tensor_fusion_helper

    from paddle_resume.cpu_fleet import kernels

    paddle.zeros([1])  # the device's first stream must be the one that computes
    kernels.patch()  # half-precision AdamW and others, for which the CPU has no kernel to lend
    tensor_fusion_helper.alignment[KIND] = 256
    unscale, address = paddle._legacy_C_ops.check_finite_and_unscale, paddle.Tensor.data_ptr

    def unscale_in_float32(gradients, scale, _, found):
        wide = [gradient.astype("float32") for gradient in gradients]
        unscale(wide, scale, wide, found)
        for gradient, result in zip(gradients, wide, strict=True):
            gradient.copy_(result.astype(gradient.dtype), True)

    paddle._legacy_C_ops.check_finite_and_unscale = unscale_in_float32
    # Whoever follows an address on the device gets a segmentation fault. Differences of addresses stay right.
    paddle.Tensor.data_ptr = lambda tensor: address(tensor) and address(tensor) + (tensor.place.is_custom_place() << 62)
