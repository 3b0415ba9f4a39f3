"""Files, text and processes. Nothing here knows of kernels."""
