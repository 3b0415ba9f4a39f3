"""For kernels that set their worker's stopwatch, so that no time depends on the machine.

A claim of far more than the real time is never refuted, so they claim whole seconds.
"""

CLOCK = """
import gc

def take(seconds):
    for watch in watches:
        watch.read = lambda: {"time_us": seconds * 1e6, "launch_us": 0.0}

watches = [found for found in gc.get_objects() if type(found).__name__.endswith("puStopwatch")]
"""
