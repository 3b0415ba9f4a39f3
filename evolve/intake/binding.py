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
class BoundCall:
    """A recorded call, with an argument for each of the interface's names."""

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
        """The code that passes all the arguments on."""
        return ", ".join(
            name if at < self.positional else f"{name}={name}" for at, name in enumerate(self.names)
        )


@dataclass(frozen=True)
class _Argument:
    """One argument of a call, and where its tensors were recorded."""

    node: Node
    tensors: tuple[int | None, ...]  # for each leaf that is one, its number among the call's tensors


def signature_of(kernel: Function, reference: Function) -> Signature:
    """Return the kernel's signature, or else the reference's, or else one that takes anything."""
    return kernel.signature or reference.signature or _ANY


def bind(
    calls: list[RecordedCall], kernel: Function, reference: Function
) -> tuple[Interface, list[BoundCall]]:
    """Return the arguments that the calls give, and each call with its defaults filled in.

    It raises a `UsageError` if the reference's parameters do not agree with the kernel's.
    """
    signature = signature_of(kernel, reference)
    given = [_by_name(call, signature, kernel if kernel.signature else reference) for call in calls]
    extra = dict.fromkeys(name for arguments in given for name in arguments)
    in_order = [*positional_names(signature), *(name for name in extra if name.startswith("*"))]
    positional = next((at for at, name in enumerate(in_order) if name not in extra), len(in_order))
    names = list(dict.fromkeys([*in_order[:positional], *extra]))
    bound_calls = []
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
        bound_calls.append(BoundCall(nodes, tuple(map(summaries.get, numbers)), call.count, samples))
    interface = Interface(tuple(name.lstrip("*") for name in names), positional)
    if (
        kernel.signature
        and reference.signature
        and (fault := _signature_mismatch(interface, signature, reference.signature))
    ):
        raise UsageError(
            f"the reference {reference.name}{_without_defaults(reference.signature)} does not agree with "
            f"the kernel {kernel.name}{_without_defaults(signature)}: {fault}"
        )
    return interface, bound_calls


def _by_name(call: RecordedCall, signature: Signature, function: Function) -> dict[str, _Argument]:
    """Return a call's arguments by name. Those that `*args` takes get numbered names, marked with a star."""
    numbers = count()

    def argument(node: Node) -> _Argument:
        return _Argument(
            node,
            tuple(next(numbers) if isinstance(leaf, RecordedTensor) else None for leaf in tree_leaves(node)),
        )

    positional = list(map(argument, call.arguments.positional))
    try:
        bound = signature.bind(
            *positional, **{name: argument(node) for name, node in call.arguments.keywords}
        )
    except TypeError as error:
        raise UsageError(
            f"a call with {len(positional) + len(call.arguments.keywords)} arguments does not fit "
            f"{function.name}{_without_defaults(signature)}: {error}"
        ) from None
    named: dict[str, _Argument] = {}
    for name, value in bound.arguments.items():
        match signature.parameters[name].kind:
            case Parameter.VAR_POSITIONAL:
                named |= {f"*{name}{number}": item for number, item in enumerate(value)}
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


def _signature_mismatch(interface: Interface, kernel: Signature, reference: Signature) -> str | None:
    """Return how the reference's parameters disagree with the kernel's, if they do."""
    ours, theirs = interface.names[: interface.positional], positional_names(reference)
    if len(ours) > len(theirs) and not any(
        parameter.kind is parameter.VAR_POSITIONAL for parameter in reference.parameters.values()
    ):
        return f"it does not take '{ours[len(theirs)]}'"
    try:
        reference.bind(*ours, **dict.fromkeys(interface.names[interface.positional :]))
    except TypeError as error:
        return str(error)
    for position, name in enumerate(ours):
        if name in theirs and theirs.index(name) != position:
            return f"'{name}' is its argument {theirs.index(name) + 1}, and the kernel's {position + 1}"
    for name in (kernel.parameters.keys() & reference.parameters.keys()) - set(interface.names):
        if _literal(kernel.parameters[name]) != _literal(reference.parameters[name]):
            return f"no call gives '{name}', and their defaults for it differ"
    return None


def _literal(parameter: Parameter) -> object:
    """Return a default's value. Defaults that are not literals count as equal, and the judge will tell."""
    try:
        return ast.literal_eval(parameter.default)
    except ValueError:
        return Ellipsis


def _without_defaults(signature: Signature) -> str:
    parameters = signature.parameters.values()
    return str(
        signature.replace(parameters=[parameter.replace(default=parameter.empty) for parameter in parameters])
    )
