"""Sorts a problem's inputs by how the judge may vary their values, and lists what kernels may assume."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch

from evolve.fitness.judge.inputs.distributions import Tensors, has_structural_zeros, is_variable
from evolve.fitness.judge.inputs.quantisation import Quantisation, may_be_quantised
from evolve.fitness.judge.inputs.usage import Usage
from evolve.tensors.spec import is_float8
from evolve.tensors.tolerance import chunks, is_finite

_MOST_LEVELS = 3  # of a mask, or of labels such as ±1
_SUBSAMPLE_SIZE = 1 << 16
_INDICES = "holds indices, lengths or labels, within the bounds and in the order that get_inputs gives them"


@dataclass
class InputRoles:
    """The inputs by how their values may be varied. Each is given by its path, such as `input[1]`."""

    usage: Usage
    continuous: list[str] = field(default_factory=list)  # floats that may take any value, largest first
    placeholders: list[str] = field(default_factory=list)  # those of them that are sampled as ones or zeros
    fixed_placeholders: list[str] = field(default_factory=list)  # the same, among the fixed inputs
    masks: list[str] = field(default_factory=list)  # a few values, in any pattern
    constants: list[str] = field(default_factory=list)  # masks, indices or lengths that hold one value
    numbers: list[str] = field(default_factory=list)  # integers that the reference only computes with
    markers: dict[str, list[int]] = field(default_factory=dict)  # such as the label that a loss ignores
    exact: list[str] = field(default_factory=list)  # floats that hold masks or indices, and have no rounding
    float8: list[str] = field(default_factory=list)  # inputs and weights alike, as are `numbers` and the next
    scales: list[str] = field(default_factory=list)  # of quantised tensors
    weights: list[str] = field(default_factory=list)  # the names of learned tensors, and the fixed inputs
    has_8_bit_matmul: bool = False
    assumptions: list[str] = field(default_factory=list)

    @property
    def has_quantised_data(self) -> bool:
        """Whether there are 8-bit floats, scales or weights of integers."""
        integer_weights = {*self.numbers, *self.masks} & set(self.weights)
        return bool(self.float8 or self.scales or integer_weights or self.usage.float8_eps)

    def within(self, tensors: Tensors) -> "InputRoles":
        """Return the roles of the inputs that a call at other sizes has, and that are not empty there."""

        def present(paths: Collection[str]) -> list[str]:
            return [path for path in paths if path in tensors and tensors[path].numel()]

        return replace(
            self,
            continuous=present(self.continuous),
            placeholders=present(self.placeholders),
            masks=present(self.masks),
            constants=present(self.constants),
            numbers=present(self.numbers),
            float8=present(self.float8),
            scales=present(self.scales),
            weights=present(self.weights),
            markers={path: self.markers[path] for path in present(self.markers)},
        )


def find_roles(
    sample: Tensors,
    other_sample: Tensors,
    declared: Mapping[str, str],
    trace: Callable[[Collection[str]], Usage],
) -> InputRoles:
    """Classify each input, from two samples and from what the reference does with it.

    `declared` says what the problem promises of an input. `trace` takes the real-valued inputs' paths.
    """
    real = [path for path, tensor in sample.items() if is_variable(tensor) and not _is_whole(tensor)]
    roles = InputRoles(trace(real))
    for path, tensor in sample.items():
        other = other_sample.get(path, tensor[None])
        if path in declared:
            assumption = declared[path]
        elif not tensor.numel():
            continue
        elif path in real:
            roles.continuous.append(path)
            assumption = "is zero wherever get_inputs makes it so" if has_structural_zeros(tensor) else ""
        elif path not in roles.usage.read:  # it is there for the kernel alone, such as a lock or a schedule
            assumption = "is as get_inputs draws it"
        elif is_variable(tensor):
            assumption = _classify_whole_floats(roles, path, tensor, is_fixed=torch.equal(tensor, other))
        elif _is_signed_float8(tensor):
            roles.float8.append(path)
            assumption = "is zero wherever get_inputs makes it so" if has_structural_zeros(tensor) else ""
        elif tensor.is_floating_point() or tensor.is_complex():
            assumption = "has values like those of get_inputs"
        else:
            assumption = _classify_integers(roles, path, tensor, is_fixed=torch.equal(tensor, other))
        roles.assumptions += [f"{path} {assumption}"] if assumption else []
    inexact = {*real, *roles.continuous}
    roles.exact = [path for path, tensor in sample.items() if is_variable(tensor) and path not in inexact]
    roles.continuous.sort(key=lambda path: -sample[path].numel())
    return roles


def add_weights(roles: InputRoles, weights: Tensors, declared: Mapping[str, str]) -> None:
    """Give roles to a model's learned tensors. Those of 16 bits or more need no other than `weights`."""
    for name, tensor in weights.items():
        if name in declared:
            roles.assumptions.append(f"the weight {name} {declared[name]}")
            continue
        roles.weights.append(name)
        if _is_signed_float8(tensor):
            roles.float8.append(name)
        elif may_be_quantised(tensor) and name in roles.usage.read:
            if roles.usage.only_computes_with(name):
                roles.numbers.append(name)
            elif bool((tensor.flatten().long().diff() > 0).all()):
                roles.assumptions.append(f"the weight {name} ascends, within the bounds that it is made with")
            else:
                roles.masks.append(name)
                roles.assumptions.append(
                    f"the weight {name} holds indices, within the bounds that it is made with"
                )


def add_scales(roles: InputRoles, quantisation: Quantisation) -> None:
    """Set the scales of quantised tensors apart from the floats that may take any value."""
    roles.has_8_bit_matmul = quantisation.has_8_bit_matmul
    roles.scales = [path for path in (*roles.continuous, *roles.weights) if path in quantisation.scales]
    roles.continuous = [path for path in roles.continuous if path not in roles.scales]
    roles.assumptions += [f"{path} holds scales, which are finite and not negative" for path in roles.scales]


def add_fixed(roles: InputRoles, paths: Collection[str]) -> None:
    """Treat these inputs as weights: they change only in the hard cases, where each gets a new ModelNew."""
    varied = {*roles.continuous, *roles.float8, *roles.scales}
    roles.weights += [path for path in paths if path in varied]
    roles.continuous = [path for path in roles.continuous if path not in paths]
    roles.fixed_placeholders = [path for path in roles.placeholders if path in paths]
    roles.placeholders = [path for path in roles.placeholders if path not in paths]
    roles.assumptions += [f"{path} has the same values in every call of one ModelNew" for path in paths]


def extremes(tensor: torch.Tensor) -> tuple[float, float]:
    """Return the least value and the greatest, for any dtype."""
    parts = (part if part.is_floating_point() else part.long() for [part] in chunks(tensor))
    lows, highs = zip(*(part.aminmax() for part in parts), strict=True)
    return torch.stack(lows).min().item(), torch.stack(highs).max().item()


def _classify_whole_floats(roles: InputRoles, path: str, tensor: torch.Tensor, *, is_fixed: bool) -> str:
    """Give a role to floats that hold whole numbers. Return what kernels may assume of them, or ""."""
    levels, is_number = _levels(tensor), roles.usage.only_computes_with(path)
    if path in roles.usage.indices:
        return _INDICES
    if is_finite(tensor) and (levels in ([0], [1]) or (is_number and (is_fixed or len(levels) == 1))):
        roles.continuous.append(path)
        roles.placeholders.append(path)
        return ""
    if len(levels) <= _MOST_LEVELS:
        roles.masks.append(path)
        return "holds only the few values that get_inputs gives it"
    if is_number:
        roles.continuous.append(path)
        return ""
    return _INDICES


def _classify_integers(roles: InputRoles, path: str, tensor: torch.Tensor, *, is_fixed: bool) -> str:
    """Give a role to integers or bools. Return what kernels may assume of them, or ""."""
    levels = _levels(tensor)
    is_constant = len(levels) == 1 and (is_fixed or tensor.numel() > 1)
    if tensor.dtype == torch.bool:
        (roles.constants if is_constant else roles.masks).append(path)
        return ""
    if levels == [0, 1] and path not in roles.usage.indices:
        roles.masks.append(path)
        return "holds only 0 and 1"
    if roles.usage.only_computes_with(path):
        roles.numbers.append(path)
        return ""
    if is_constant:
        roles.constants.append(path)
    elif markers := _missing_markers(tensor, roles.usage.markers.get(path, [])):
        roles.markers[path] = markers
        return f"{_INDICES}, or else {' or '.join(map(str, markers))}"
    return "is always as get_inputs gives it" if is_fixed and not is_constant else _INDICES


def _missing_markers(tensor: torch.Tensor, markers: list[int]) -> list[int]:
    """Return the two that the sample holds least of. A marker among offsets would break their order."""
    values, limits = _subsample(tensor).long(), torch.iinfo(tensor.dtype)
    if len(values) > 4 and bool((values.diff() >= 0).all()):
        return []
    storable = [marker for marker in markers if limits.min <= marker <= limits.max]
    return sorted(storable, key=lambda marker: int((values == marker).sum()))[:2]


def _is_signed_float8(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has 8-bit floats, other than the bare exponents that serve as scales."""
    return is_float8(tensor.dtype) and tensor.dtype.is_signed


def _is_whole(tensor: torch.Tensor) -> bool:
    return all(torch.equal(part, part.round()) for part in (_subsample(tensor), tensor))


def _levels(tensor: torch.Tensor) -> list[float]:
    """Return the distinct values of an even sample, with the least and the greatest."""
    return sorted({*_subsample(tensor).double().unique().tolist(), *extremes(tensor)})


def _subsample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SUBSAMPLE_SIZE | 1]
