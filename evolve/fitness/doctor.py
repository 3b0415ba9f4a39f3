"""Reports this machine's devices, compilers and protections, for `evolve doctor`."""

import shutil
import subprocess
from importlib import metadata
from typing import Any

from evolve.backends import BACKENDS
from evolve.fitness.confinement import protections
from evolve.fitness.devices import unsupported_gpus
from evolve.native import _cubin
from evolve.native._toolchain import BuildError, cpp_compiler


def examine() -> dict[str, dict[str, Any]]:
    """Return the findings by section. What is missing is None or False."""
    import torch

    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    obstacles = {"GPUs": unsupported_gpus(), "Triton": BACKENDS["triton"].missing_tool("cuda")}
    findings: dict[str, dict[str, Any]] = {
        "devices": {"cpu": f"{torch.get_num_threads()} threads", **(gpus or {"cuda": None})},
        "compilers": {
            "PyTorch": str(torch.__version__),
            "Triton": next((package.version for package in metadata.distributions(name="triton")), None),
            "C++": _cpp_version(),
            "NVRTC": _cubin.nvrtc_version(),
            "nvcc": _cubin.nvcc(),
            "ninja (for load_inline)": shutil.which("ninja"),
            "compute-sanitizer": _cubin.find_tool("compute-sanitizer"),
        },
        "protections": protections(),
    }
    problems = {subject: obstacle for subject, obstacle in obstacles.items() if obstacle}
    return findings | ({"problems": problems} if problems else {})


def _cpp_version() -> str | None:
    try:
        command = [*cpp_compiler(), "--version"]
    except BuildError:
        return None
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
