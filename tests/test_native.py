import pytest
import torch

from evolve import native

SOURCE = """
// void fill(char not_this_one)
extern "C" void fill(double* out, int a, long b, float c, const double d, bool e) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = KNOB;
}
void mangled() {}
"""


def test_arguments_take_the_declared_types_and_knobs_become_macros():
    out = torch.zeros(6, dtype=torch.float64)
    for knob in (7, 8):
        native.cpp(SOURCE, KNOB=knob).fill(out, -1, 2**40, 3, 0.1, True)
        assert out.tolist() == [-1, 2**40, 3, 0.1, 1, knob]


def test_misuse_is_explained():
    library = native.cpp(SOURCE, KNOB=7)
    with pytest.raises(TypeError, match="takes 6 arguments, but got 1"):
        library.fill(torch.zeros(6))
    with pytest.raises(TypeError, match="a tensor for each pointer"):
        library.fill(0, 1, 2, 3, 4, 5)
    with pytest.raises(native.BuildError, match='must be declared `extern "C"`'):
        library.mangled()
    with pytest.raises(native.BuildError, match=r"kernel\.cpp:4:\d+: error: .*KNOB"):
        native.cpp(SOURCE)
