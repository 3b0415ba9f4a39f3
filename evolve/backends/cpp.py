"""C++ for the CPU, built by `evolve.native.cpp` or by PyTorch's `load_inline`."""

from evolve.backends.base import Backend
from evolve.core.records import DeviceKind
from evolve.core.source import SourceUsage


class CppBackend(Backend):
    """C++ functions, compiled to a shared library."""

    name = "cpp"
    device = "cpu"
    is_default = True
    native_builder = "cpp"
    build_errors = ("BuildError",)

    def recognises(self, usage: SourceUsage) -> bool:
        return (
            bool(usage.calls & {"cpp", "native.cpp", "evolve.native.cpp"}) or "cpp_sources" in usage.keywords
        )

    def missing_tool(self, device: DeviceKind) -> str | None:
        from evolve.native._toolchain import BuildError, cpp_compiler

        try:
            cpp_compiler()
        except BuildError as error:
            return str(error)
        return None
