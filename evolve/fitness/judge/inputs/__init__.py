"""Decides which input values a kernel is tried on."""
