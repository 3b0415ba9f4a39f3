"""Turns a user's own kernel, its reference and its calls into a problem and a seed. It imports PyTorch."""
