import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.model.document import Document
from gpuyard.model.errors import BadInput

CLEAN = "name: a\nitems:\n  - size: 1\n  - size: 2\n"


class Item(msgspec.Struct, forbid_unknown_fields=True):
    size: int


class File(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    items: list[Item]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("  -", "\t-"),
        CLEAN.replace(" ", "\xa0"),
        "root@node:~# cat file.yaml\n" + CLEAN + "root@node:~# ",
        f"```yaml\n{CLEAN}```\n",
    ],
)
def test_saved_and_pasted_forms_read_like_the_clean_one(text):
    assert Document(text, "f").convert(File) == File("a", [Item(1), Item(2)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "name: b\n", "line 5: 'name' is already on line 1"),
        (CLEAN + "    sise: 3\n", "line 5: unknown key 'sise'"),
        (CLEAN.replace("2", "two"), "line 4: size: Expected `int`"),
        (CLEAN.replace("  -", "\t-", 1), "line 3: this is indented with a tab"),
        ("items: []", "the key 'name' is missing"),
        ("a: [1,\nb: }", "not valid YAML"),
        ("# nothing", "is empty"),
        ("[" * 40 + "]" * 40, "over the limit"),
        ("a: &a [*a]", "over the limit"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "over the limit",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named_with_their_line(text, message):
    with pytest.raises(BadInput, match=message):
        Document(text, "f").convert(File)


@given(st.lists(st.sampled_from([*"[]{}:,-&*!?<|>'\"\n\t a1", "!!int ", "!!set ", "<<: ", "\0"])))
def test_no_text_gives_a_traceback(pieces):
    with pytest.raises(BadInput, match=r"^f"):
        Document("".join(pieces), "f").convert(File)
