"""Builds the CUDA or C++ in a kernel. This is the only part of evolve that a candidate may import."""

from evolve.native._cpp import cpp
from evolve.native._cuda import cuda
from evolve.native._toolchain import BuildError

__all__ = ["BuildError", "cpp", "cuda"]
