"""Matches recorded calls to the kernel's parameters, and those to the reference's."""

import ast
from dataclasses import dataclass
from inspect import Parameter, Signature
from itertools import count

from torch.utils._pytree import tree_leaves

from evolve.bundling import Function
from evolve.core.errors import UsageError
from evolve.problems.recording.calls import (
    CallSample,
    Node,
    RecordedCall,
    RecordedTensor,
    Unrecordable,
    describe,
    positional_names,
)
from evolve.problems.recording.values import Values

_ANY = Signature([Parameter("arg", Parameter.VAR_POSITIONAL), Parameter("more", Parameter.VAR_KEYWORD)])


@dataclass(frozen=True)
class Row:
    """A call, with a node for each of the interface's names."""

    nodes: tuple[Node, ...]
    values: tuple[Values | None, ...]  # for each leaf
    count: int
    samples: tuple[CallSample, ...]  # with their tensors in the order of the nodes


@dataclass(frozen=True)
class Interface:
    """The arguments that any call gives. The first are passed on by position, and the rest by keyword."""

    names: tuple[str, ...]
    positional: int

    @property
    def passed(self) -> str:
        return ", ".join(
            name if at < self.positional else f"{name}={name}" for at, name in enumerate(self.names)
        )


@dataclass(frozen=True)
class _Argument:
    node: Node
    tensors: tuple[int | None, ...]  # for each leaf that is one, its number among the call's tensors


def signature_of(kernel: Function, reference: Function) -> Signature:
    return kernel.signature or reference.signature or _ANY


def bind(calls: list[RecordedCall], kernel: Function, reference: Function) -> tuple[Interface, list[Row]]:
    signature = signature_of(kernel, reference)
    given = [_by_name(call, signature, kernel if kernel.signature else reference) for call in calls]
    extra = dict.fromkeys(name for arguments in given for name in arguments)
    in_order = [*positional_names(signature), *(name for name in extra if name.startswith("*"))]
    positional = next((at for at, name in enumerate(in_order) if name not in extra), len(in_order))
    names = list(dict.fromkeys([*in_order[:positional], *extra]))
    rows = []
    for call, arguments in zip(calls, given, strict=True):
        filled = [arguments.get(name) or _default(name, signature, kernel) for name in names]
        numbers = [number for argument in filled for number in argument.tensors]
        summaries = dict[int | None, Values | None](enumerate(call.values))
        samples = tuple(
            CallSample(
                tuple(sample.tensors[number] for number in numbers if number is not None), sample.is_typical
            )
            for sample in call.samples
        )
        nodes = tuple(argument.node for argument in filled)
        rows.append(Row(nodes, tuple(map(summaries.get, numbers)), call.count, samples))
    interface = Interface(tuple(name.lstrip("*") for name in names), positional)
    if (
        kernel.signature
        and reference.signature
        and (fault := _clash(interface, signature, reference.signature))
    ):
        raise UsageError(
            f"the reference {reference.name}{_shown(reference.signature)} does not agree with "
            f"the kernel {kernel.name}{_shown(signature)}: {fault}"
        )
    return interface, rows


def _by_name(call: RecordedCall, signature: Signature, function: Function) -> dict[str, _Argument]:
    """Those that `*args` takes get numbered names, marked with a star."""
    numbers = count()

    def argument(node: Node) -> _Argument:
        return _Argument(
            node,
            tuple(next(numbers) if isinstance(one, RecordedTensor) else None for one in tree_leaves(node)),
        )

    positional = list(map(argument, call.arguments.positional))
    try:
        bound = signature.bind(
            *positional, **{name: argument(node) for name, node in call.arguments.keywords}
        )
    except TypeError as error:
        raise UsageError(
            f"a call with {len(positional) + len(call.arguments.keywords)} arguments does not fit "
            f"{function.name}{_shown(signature)}: {error}"
        ) from None
    named: dict[str, _Argument] = {}
    for name, value in bound.arguments.items():
        match signature.parameters[name].kind:
            case Parameter.VAR_POSITIONAL:
                named |= {f"*{name}{number}": one for number, one in enumerate(value)}
            case Parameter.VAR_KEYWORD:
                named |= value
            case _:
                named[name] = value
    return named


def _default(name: str, signature: Signature, kernel: Function) -> _Argument:
    try:
        node = describe(ast.literal_eval(signature.parameters[name].default), name, [])
    except (KeyError, ValueError, Unrecordable):
        raise UsageError(
            f"only some calls give '{name.lstrip('*')}', and {kernel.name} has no plain default for it; "
            "give it in every call"
        ) from None
    return _Argument(node, tuple(None for _ in tree_leaves(node)))


def _clash(interface: Interface, kernel: Signature, reference: Signature) -> str | None:
    ours, theirs = interface.names[: interface.positional], positional_names(reference)
    if len(ours) > len(theirs) and not any(
        one.kind is one.VAR_POSITIONAL for one in reference.parameters.values()
    ):
        return f"it does not take '{ours[len(theirs)]}'"
    try:
        reference.bind(*ours, **dict.fromkeys(interface.names[interface.positional :]))
    except TypeError as error:
        return str(error)
    for place, name in enumerate(ours):
        if name in theirs and theirs.index(name) != place:
            return f"'{name}' is its argument {theirs.index(name) + 1}, and the kernel's {place + 1}"
    for name in (kernel.parameters.keys() & reference.parameters.keys()) - set(interface.names):
        if _literal(kernel.parameters[name]) != _literal(reference.parameters[name]):
            return f"no call gives '{name}', and their defaults for it differ"
    return None


def _literal(parameter: Parameter) -> object:
    """Defaults that are no literals may be equal however they are spelt, which the judge will tell."""
    try:
        return ast.literal_eval(parameter.default)
    except ValueError:
        return Ellipsis


def _shown(signature: Signature) -> str:
    parameters = signature.parameters.values()
    return str(signature.replace(parameters=[one.replace(default=one.empty) for one in parameters]))
