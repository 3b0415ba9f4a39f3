"""Recognises the library's operators by what a program computes, whatever it is called or made of."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import permutations

import torch
from torch.nn import functional

from evolve.models.distances import distance
from evolve.models.manifest import Layout
from evolve.models.tracing.program import Program

Tensor = torch.Tensor
_MOST_INPUTS = 4
_SCALES = (0.15, 1e-3, 4.0)  # an epsilon shows only in small values, and a clamp in large ones
_SAME = 1e-4
_DEFAULT_EPSILONS = (1e-5, torch.finfo(torch.float32).eps)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not (q.ndim == 4 and q.shape == k.shape == v.shape):
        raise ValueError("not self-attention")
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (functional.silu(x.mm(gate.t())) * x.mm(up.t())).mm(down.t())


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2], x[..., 1::2]
    if not even.shape[-2:] == cos.shape == sin.shape:
        raise ValueError("not one angle for each position and pair")
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


# What the library's kernels compute, with their weights as arguments.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "matmul": torch.mm,
    "softmax": lambda x: x.softmax(-1),
    "reduce": lambda x: x.sum(-1),
    "layernorm": lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[1:], weight, bias, eps),
    "rmsnorm": lambda x, weight, eps: functional.rms_norm(x, x.shape[1:], weight, eps),
    "flash_attention": _attention,
    "fused_mlp": _swiglu,
    "cross_entropy": functional.cross_entropy,
    "rotary_embedding": _rotary,
}
_HAVE_EPSILON = ("layernorm", "rmsnorm")

# The ways in which a model may call each: one expression for each result. {0} is some input, and so on.
_ROWS = "{0}.reshape(-1, {0}.shape[-1])"
_AS_BEFORE, _NEW_WIDTH = ".view({0}.shape)", ".view(*{0}.shape[:-1], -1)"
_ONES, _ZEROS = "{0}.new_ones({0}.shape[-1])", "{0}.new_zeros({0}.shape[-1])"
_WEIGHT, _BIAS = (f"{{{n}}}.to({{0}}.dtype).contiguous().view(-1)" for n in (1, 2))
_KEYS_AND_VALUES = "*(one.repeat_interleave({0}.shape[1] // one.shape[1], 1) for one in ({1}, {2}))"


def _rotation(x: int, cos: int, *, heads_last: bool) -> str:
    swap = ".transpose(1, 2)" * heads_last
    angles = (f"{{{n}}}.to({{{x}}}.dtype).reshape(-1, {{{n}}}.shape[-1])" for n in (cos, cos + 1))
    return f"kernel({{{x}}}{swap}, {', '.join(angles)}){swap}"


_USES: dict[str, list[tuple[str, ...]]] = {
    "matmul": [
        (f"kernel({_ROWS}, {other}){_NEW_WIDTH}{bias}",)
        for other in ("{1}.t()", "{1}")
        for bias in ("", " + {2}")
    ],
    "softmax": [(f"kernel({_ROWS}){_AS_BEFORE}",)],
    "reduce": [(f"kernel({_ROWS}).view({{0}}.shape[:-1])",), (f"kernel({_ROWS}){_NEW_WIDTH}",)],
    "layernorm": [
        (f"kernel({_ROWS}, {weight}, {bias}){_AS_BEFORE}",)
        for weight, bias in ((_WEIGHT, _BIAS), (_WEIGHT, _ZEROS), (_ONES, _ZEROS))
    ],
    "rmsnorm": [(f"kernel({_ROWS}, {weight}){_AS_BEFORE}",) for weight in (_WEIGHT, _ONES)],
    "flash_attention": [
        ("kernel({0}, {1}, {2})",),
        (f"kernel({{0}}, {_KEYS_AND_VALUES})",),
        ("kernel(*(one.transpose(1, 2) for one in ({0}, {1}, {2}))).transpose(1, 2)",),
    ],
    "fused_mlp": [
        (f"kernel({_ROWS}, {{1}}.contiguous(), {{2}}.contiguous(), {{3}}.contiguous()){_NEW_WIDTH}",)
    ],
    "cross_entropy": [(f"kernel({_ROWS}, {{1}}.reshape(-1))",)],
    "rotary_embedding": [
        tuple(_rotation(x, count, heads_last=heads_last) for x in range(count))
        for count in (1, 2)
        for heads_last in (False, True)
    ],
}


@dataclass(frozen=True)
class Match:
    operator: str
    results: tuple[str, ...]  # expressions of `kernel` and the program's inputs, {0}, {1} and so on
    eps: float | None

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        kernel = _KERNELS[self.operator]
        names = [f"x{number}" for number in range(len(inputs))]
        scope = {"kernel": kernel if self.eps is None else partial(kernel, eps=self.eps)}
        return [
            eval(one.format(*names), scope | dict(zip(names, inputs, strict=True))) for one in self.results
        ]


def recognise(
    program: Program, inputs: Sequence[Layout], results: Sequence[Layout], device: torch.device
) -> Match | None:
    kinds = ["float" in one.dtype for one in inputs]
    has_labels = kinds == [True, False] and inputs[1].dtype == "int64"
    if len(inputs) > _MOST_INPUTS or not (all(kinds) or has_labels):
        return None
    classes = min((size for size in inputs[0].shape if size > 1), default=1)  # safe as any index

    @cache
    def trial(scale: float) -> tuple[list[Tensor], list[Tensor]]:
        values = [_drawn(one, scale, classes, device) for one in inputs]
        return values, program.function()(*values)

    def agrees(match: Match, scale: float) -> bool:
        values, expected = trial(scale)
        return all(distance(*pair) < _SAME for pair in zip(match.run(values), expected, strict=True))

    blanks = [torch.empty(one.shape, dtype=getattr(torch, one.dtype), device="meta") for one in inputs]
    outline = [(getattr(torch, one.dtype), one.shape) for one in results]
    for match in _guesses(program, has_labels):
        try:
            fits = [(one.dtype, one.shape) for one in match.run(blanks)] == outline
            if fits and all(agrees(match, scale) for scale in _SCALES):
                return match
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError):  # the shapes do not suit
            continue
    return None


def _guesses(program: Program, has_labels: bool) -> Iterator[Match]:
    text = "\n".join(program.lines)
    small = (float(one) for one in re.findall(r"\b(?:0\.\d+|\d(?:\.\d+)?e-\d+)", text))
    epsilons = dict.fromkeys([*small, *_DEFAULT_EPSILONS])
    for operator, uses in _USES.items():
        for use in uses if has_labels == (operator == "cross_entropy") else []:
            if (len(use), len(set(re.findall(r"{\d}", "".join(use))))) != (
                len(program.results),
                program.arity,
            ):
                continue
            for order in permutations(f"{{{number}}}" for number in range(program.arity)):
                for eps in epsilons if operator in _HAVE_EPSILON else [None]:
                    yield Match(operator, tuple(one.format(*order) for one in use), eps)


def _drawn(layout: Layout, scale: float, classes: int, device: torch.device) -> Tensor:
    """Integers are drawn as labels."""
    if "float" in layout.dtype:
        return torch.randn(layout.shape, dtype=torch.float32, device=device) * scale
    return torch.randint(classes, layout.shape, device=device)
