"""A struct that the Python package mirrors with ctypes must have the layout that include/idem.h gives it."""

import ctypes
import re
import subprocess

import pytest
from conftest import ROOT
from idem_llm import _header as header
from idem_llm import _library

MIRRORS = [
    value
    for value in vars(header).values()
    if isinstance(value, type) and value in ctypes.Structure.__subclasses__()
]


def compile_assertions(name, mirror):
    """Has the compiler compare the size of the struct, and the place and size of each field."""
    claims = [f"sizeof({name}) == {ctypes.sizeof(mirror)}"]
    for field, _ in mirror._fields_:
        place = getattr(mirror, field)
        claims.append(f"offsetof({name}, {field}) == {place.offset}")
        claims.append(f"sizeof((({name} *)0)->{field}) == {place.size}")
    source = '#include "idem.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    # A field that the mirror lacks may hide in padding, where no size shows it.
    zeros = ", ".join(
        "{0}" if issubclass(kind, ctypes.Array | ctypes.Structure) else "0" for _, kind in mirror._fields_
    )
    source += f"{name} every_field = {{{zeros}}};\n"
    command = ["cc", "-fsyntax-only", "-Werror=missing-field-initializers", f"-I{ROOT}/include", "-xc", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.parametrize("mirror", MIRRORS, ids=lambda mirror: mirror.__name__)
def test_mirror_matches_the_header(mirror):
    name = "idem" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), mirror.__name__)
    done = compile_assertions(name, mirror)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("fields", [header.ReplyOptions._fields_[:-1], header.ReplyOptions._fields_[::-1]])
def test_a_stale_mirror_is_caught(fields):
    stale = type("Stale", (ctypes.Structure,), {"_fields_": fields})
    assert compile_assertions("idem_reply_options", stale).returncode != 0


def enum(name):
    text = re.sub(r"/\*.*?\*/", "", (ROOT / "include/idem.h").read_text(), flags=re.S)
    return re.findall(r"IDEM_(\w+)", re.search(rf"enum {{([^}}]*)}} idem_{name};", text)[1])


def test_enums_match_the_header():
    for name, spellings in [
        ("kernels", header.KERNELS),
        ("math", header.MATHS),
        ("kv", header.KV_TYPES),
        ("draft", header.DRAFTS),
    ]:
        assert enum(name) == [f"{name}_{spelling}".upper() for spelling in spellings]
    for name, prefix in [
        ("tags", "TAGS_"),
        ("part_kind", "PART_"),
        ("finish", "FINISH_"),
        ("format", "FORMAT_"),
    ]:
        values = {key: value for key, value in vars(header).items() if key.startswith(prefix)}
        assert values and values == {key: enum(name).index(key) for key in values}
    assert len(enum("status")) == 1 + len(_library._ERRORS)
