"""The environment variables that a worker gets."""

import os
import re

_ALLOWED = re.compile(
    r"PATH|LD_LIBRARY_PATH|LIBRARY_PATH|CPATH|CC|CXX|LANG|LC_ALL|PYTHON(PATH|HOME|USERBASE)|HOME"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES|DEVICE_ORDER)|TORCH_CUDA_ARCH_LIST|(OMP|MKL)_NUM_THREADS|TRITON_\w+_PATH"
)
# Freed memory stays in the process, as it does on a GPU, so that page faults stay out of CPU timings.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def worker_environment() -> dict[str, str]:
    """Return the variables that Python and the compilers need, and no others, so that no key leaks."""
    allowed = {name: value for name, value in os.environ.items() if _ALLOWED.fullmatch(name)}
    return allowed | _KEEP_FREED_MEMORY
