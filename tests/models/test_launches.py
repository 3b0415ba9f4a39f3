"""Triton's own dispatcher and compiler, over a driver that records launches and needs no GPU."""

from types import SimpleNamespace

import pytest
import torch

from evolve.models.applying.launches import shorten_launches
from evolve.runtime.embedding import Embedded

triton = pytest.importorskip("triton")

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def scaled(x, factor):
    return x * factor

@triton.jit
def kernel(x, out, count, factor=2.0, BLOCK: tl.constexpr = 64, KIND: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, mask=at < count), factor), mask=at < count)
"""


@pytest.fixture
def launches(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    made, streams = [], iter(range(1, 1000))

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            values = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
            made.append(
                SimpleNamespace(
                    what=((x, y, z), metadata.hash, packed, values), stream=stream, is_short=not enter
                )
            )

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: next(streams),
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
            load_binary=lambda *_: (1, 2, 32, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return made


def test_a_repeated_launch_skips_the_dispatcher_and_is_the_same_launch(launches):
    x, y, out = torch.empty(3, 256)
    half = x.half()
    module = Embedded("launched", SOURCE).module

    def launch_all():
        module.kernel[4,](x, out, 256)
        module.kernel[4,](y, out, 256)
        module.kernel[4,](x[1:], out, 256)
        module.kernel[4,](half, out, 256)
        module.kernel[1, 2](x, out, 1)
        module.kernel[1, 2, 3](x, out, 255, 3.0, num_warps=2)
        module.kernel[lambda meta: (meta["count"] // meta["BLOCK"],)](x, count=256, BLOCK=32, out=y)
        module.kernel[4,](x, out, 256, KIND=triton.language.float32)
        return [launches.pop(0) for _ in range(8)]

    usual = launch_all()
    shorten_launches(module)
    first, second = launch_all(), launch_all()
    assert (
        [value.what for value in usual] == [value.what for value in first] == [value.what for value in second]
    )
    assert len({value.what[1] for value in usual}) == 7
    assert [value.is_short for value in first] == [False, True, *[False] * 6]
    assert [value.is_short for value in second] == [*[True] * 7, False]
    assert len({value.stream for value in first + second}) == 16
