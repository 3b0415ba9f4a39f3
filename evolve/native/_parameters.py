"""Asks the compiler for the parameters of a source's functions.

Templates are appended to the source. They leave a line of text in the binary for each function, with a
letter for each parameter's type, which is a capital for a pointer. So macros and typedefs need no parsing.
"""

import re
from collections.abc import Callable, Iterable
from string import ascii_lowercase
from typing import NamedTuple

from evolve.native._toolchain import BuildError

OTHER, TENSOR_MAP = "another type", "CUtensorMap"
_INTEGERS = ("short", "int", "long", "long long")
_NAMED_TYPES = (
    *("bool", "char", "signed char", "unsigned char", *_INTEGERS),
    *(f"unsigned {integer}" for integer in _INTEGERS),
    *("float", "double", "__half", "__half2", "__nv_bfloat16", "__nv_bfloat162"),
)
_LETTERS = dict(zip((OTHER, TENSOR_MAP, *_NAMED_TYPES), ascii_lowercase, strict=False))
_TYPES = {letter: name for name, letter in _LETTERS.items()}
# Every name has a prefix, since knobs such as T and N are macros.
_TEMPLATES = """
struct __half; struct __half2; struct __nv_bfloat16; struct __nv_bfloat162;
template <char evolve_c> struct evolve_is { static constexpr char evolve_letter = evolve_c; };
template <class evolve_t> struct evolve_named : evolve_is<'a'> {};
template <class evolve_t> struct evolve_named<const evolve_t> : evolve_named<evolve_t> {};
template <class evolve_t> struct evolve_named<volatile evolve_t> : evolve_named<evolve_t> {};
template <class evolve_t> struct evolve_named<const volatile evolve_t> : evolve_named<evolve_t> {};
template <class evolve_t>
struct evolve_parameter : evolve_is<sizeof(evolve_t) == 128 ? 'b' : evolve_named<evolve_t>::evolve_letter> {};
template <class evolve_t> struct evolve_parameter<evolve_t&> : evolve_is<'a'> {};
template <class evolve_t>
struct evolve_parameter<evolve_t*> : evolve_is<evolve_named<evolve_t>::evolve_letter - 'a' + 'A'> {};
template <class evolve_t> struct evolve_parameter<evolve_t* __restrict__> : evolve_parameter<evolve_t*> {};
template <class... evolve_t> struct evolve_letters {
    char evolve_text[sizeof...(evolve_t) + 1] = {evolve_parameter<evolve_t>::evolve_letter..., ';'};
};
#ifdef __CUDACC__
#define EVOLVE_IN_BINARY __device__
#else
#define EVOLVE_IN_BINARY
#endif
template <class evolve_r, class... evolve_t>
EVOLVE_IN_BINARY evolve_letters<evolve_t...> evolve_describe(evolve_r (*)(evolve_t...));
"""
_DESCRIPTION = """
struct evolve_line_{name} {{ char evolve_label[{length}]; decltype(evolve_describe({name})) evolve_types; }};
EVOLVE_IN_BINARY evolve_line_{name} evolve_parameters_{name} = {{"{label}", {{}}}};
"""
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_LIKELY_NAME = re.compile(r'(?:extern\s*"C"|__global__)[^;{}]*?\b(?!__)(\w+)\s*\([^;{}()]*\)\s*\{')


class Parameter(NamedTuple):
    """The type of one parameter of a C function."""

    type: str  # as C++ names it; for a pointer, what it points to
    is_pointer: bool


class BuiltProgram:
    """A built source that knows its functions' parameters. `build` turns source into a binary."""

    def __init__(self, source: str, build: Callable[[str], bytes]) -> None:
        self._source = source
        self._build = build
        # A guess at the names saves a second build. Nothing else depends on it.
        names = dict.fromkeys(_LIKELY_NAME.findall(_COMMENT.sub("", source)))
        self.built_source = source + _descriptions(names)
        try:
            self.binary = build(self.built_source)
        except BuildError:
            self.built_source = source
            self.binary = build(source)

    def parameters(self, name: str) -> list[Parameter]:
        """Return the parameters of a function, or raise BuildError if there is none of that name."""
        line = re.compile(re.escape(_label(name)).encode() + rb"\0([a-zA-Z]*);")
        if not (found := line.search(self.binary) or line.search(self._built_to_describe(name))):
            raise BuildError(f"the compiler did not describe the parameters of {name}")
        return [Parameter(_TYPES[letter.lower()], letter.isupper()) for letter in found[1].decode()]

    def _built_to_describe(self, name: str) -> bytes:
        namespaces = re.findall(r"\bnamespace\s+([\w:]+)\s*\{", _COMMENT.sub("", self._source))
        opened = "".join(f"\nusing namespace {namespace};" for namespace in namespaces)
        try:
            return self._build(self._source + opened + _descriptions([name]))
        except BuildError:
            raise BuildError(f'the source has no `extern "C"` function named {name}') from None


def _descriptions(names: Iterable[str]) -> str:
    """Return the C++ that writes a line for each of these functions."""
    letters = (
        f"template <> struct evolve_named<{name}> : evolve_is<'{_LETTERS[name]}'> {{}};\n"
        for name in _NAMED_TYPES
    )
    lines = (
        _DESCRIPTION.format(name=name, label=_label(name), length=len(_label(name)) + 1) for name in names
    )
    return "".join(["\n", _TEMPLATES, *letters, *lines])


def _label(name: str) -> str:
    return f"parameters of {name}"
