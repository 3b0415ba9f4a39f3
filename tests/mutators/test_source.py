from itertools import chain

import pytest
from support.toy import SEED

from evolve.backends import DEVICE_BACKENDS, backend_of
from evolve.core.source import essence, fingerprint
from evolve.mutators import built_in_prompt

pytestmark = pytest.mark.quick

LOOP = "for (long i = 0; i < n; ++i) out[i] = 2 * x[i] + 1;"


@pytest.mark.parametrize(
    "same",
    [f"{LOOP}  // it's faster", f"/* one\npass */ {LOOP}", "for(long i=0;i<n;++i)\n\tout[i]=2*x[i]+1;"],
)
def test_comments_and_formatting_in_cpp_make_no_new_kernel(same):
    assert fingerprint(SEED.replace(LOOP, same)) != fingerprint(SEED)
    assert essence(SEED.replace(LOOP, same)) == essence(SEED)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a + +b;", "a ++b;"),
        ('asm("a // b");', 'asm("a // c");'),
        ("\n#define F(x) x\n", "\n#define F (x) x\n"),
        ("\n#pragma unroll\n4;", "\n#pragma unroll 4\n;"),
    ],
)
def test_space_that_changes_the_meaning_of_cpp_does(one, other):
    assert essence(SEED.replace(LOOP, one)) != essence(SEED.replace(LOOP, other))


def test_a_definition_inside_a_string_is_part_of_that_string():
    source = 'text = """\n\ndef f():\n    return 1\n"""\n'
    assert fingerprint(source) == fingerprint("text = '\\n\\ndef f():\\n    return 1\\n'")
    assert fingerprint(source) != fingerprint(source.replace("return 1", "return  1"))


@pytest.mark.parametrize(
    ("source", "backend"),
    [
        ("import torch\nimport math", "torch"),
        ("import triton.language as tl", "triton"),
        ("import triton\nfrom evolve import native\nmodule = native.cuda('')", "cuda"),
        ("def build():\n    return load_inline('name', cpp_sources='')", "cpp"),
        ("import torch\n\n\ndef kernel():\n    import cutlass.cute as cute", "other"),
    ],
)
def test_a_files_language_is_recognised_and_an_unknown_one_is_not_taken_for_pytorch(source, backend):
    assert backend_of(source).name == backend


def test_every_language_that_can_be_asked_for_has_a_part_of_the_prompt():
    for name in chain(*DEVICE_BACKENDS.values()):
        assert built_in_prompt(f"parts/{name}")
