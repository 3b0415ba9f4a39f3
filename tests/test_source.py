import pytest
from support.toy import SEED

from evolve.core.source import essence, fingerprint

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
