"""Times kernels, audits their clocks, and keeps other work off the device meanwhile."""
