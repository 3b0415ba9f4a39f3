"""Runs a kernel under one of NVIDIA's tools: compute-sanitizer, or Nsight Compute."""
