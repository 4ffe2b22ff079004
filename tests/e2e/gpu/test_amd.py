"""The GPU back end on the emulated Radeon cards of tests/emulator."""

import json
import re

import pytest
from conftest import BUILD

EMULATOR = BUILD / "emulator"
NOTICE = "verified in emulation only"
pytestmark = pytest.mark.skipif(
    not all((EMULATOR / f"rdna{rdna}.so").exists() for rdna in (2, 3, 4)),
    reason="the Radeon emulator needs x86-64 and IDEM_AMD=ON",
)


@pytest.fixture
def on(idem):
    """on("gfx1100", "check", ...) runs idem on a machine with those cards."""

    def run(cards, *args, **options):
        return idem(*args, env={"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": cards}, **options)

    return run


def test_info_lists_both_vendors_and_says_what_cannot_be_used(on):
    devices = json.loads(on("gfx906:xnack-,sm_86,gfx1151", "info", "--json").stdout)["devices"]
    assert [device["id"] for device in devices] == ["cpu", "cuda:0", "hip:0", "hip:1"]
    assert ["problem" in device for device in devices] == [False, False, True, False]
    assert "is gfx906, and" in devices[2]["problem"]


@pytest.mark.parametrize(
    ("cards", "shape", "device", "fingerprint"),
    [
        ("", "tiny", "cpu", "/f32/"),
        ("gfx1036", "tiny", "cpu", "/f32/"),
        ("gfx1036,gfx1201", "tiny", "hip:1", "emulated-gfx1201-portable/bf16/kv-bf16"),
        ("gfx1100,sm_86", "tiny", "cuda:0", "emulated-sm86-portable/bf16/kv-bf16"),
        ("gfx1100", "tiny:q4_k_m", "hip:0", "emulated-gfx1100-portable/bf16/kv-bf16"),
        ("gfx1031", "tiny", "hip:0", "emulated-gfx1031-portable/f16/kv-f16"),
        ("gfx1031", "tiny:q4_k_m", "hip:0", "emulated-gfx1031-portable/int8/kv-f16"),
    ],
)
def test_auto(on, cards, shape, device, fingerprint):
    done = on(cards, "info", "--shape", shape, "--json")
    info = json.loads(done.stdout)
    assert info["plan"]["device"].split()[0] == device and fingerprint in info["fingerprint"]
    notices = [line for line in done.stderr.splitlines() if "are random" not in line]
    assert [NOTICE in line for line in notices] == [True] * device.startswith("hip")


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ("sm_86", ["hip"], "the HIP runtime finds no AMD card"),
        ("gfx1100", ["hip:1"], "there is no hip:1: this machine has 1 AMD card"),
        ("gfx1010", ["hip"], "is gfx1010, and idem has kernels only for gfx1030 to 1032"),
        ("gfx11000", ["hip"], "is gfx11000, and"),
        ("gfx1030", ["hip", "--math", "bf16"], "gfx1030, which has no bf16 instructions; use f16 or int8"),
        ("gfx1030", ["hip", "--math", "f32"], "only on the CPU; on hip:0 use f16 or int8"),
    ],
)
def test_refusals_name_their_cause(on, cards, options, message):
    done = on(cards, "score", "--shape", "tiny", "--device", *options, stdin="[1, 2]", status=1)
    assert message in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "card", ["gfx1031", "gfx1032", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200"]
)
def test_every_target_gets_an_object_that_names_it(on, card):
    """The stand-in refuses any other. The three remaining targets run all the tests below."""
    report = on(f"gfx900,{card}", "check", "--device", "hip:1", "--math", "f16", "--only", "embed/F16").stdout
    assert report.endswith("1 passed, 0 failed, 0 skipped\n")


def test_the_report_names_the_card_and_covers_every_math_mode(on):
    output = on("gfx1201", "check", "--only", "Q8_0/integers", "--report").stdout
    report = output.split("paste from here to the end")[1]
    assert re.search(r"^device +hip:0 .*gfx1201\ndriver +HIP 6\.3\.0 ", report, re.MULTILINE)
    assert re.findall(r"^(\S*matmul) +1 +0 +0 +0 ", report, re.MULTILINE) == [
        "matmul",
        "f16/matmul",
        "int8/matmul",
    ]
    assert NOTICE in report and "say nothing of a card" in report and "TFLOP/s" in report


@pytest.mark.parametrize(("card", "math"), [("gfx1030", "f16"), ("gfx1100", "bf16")])
def test_masks_hide_the_signs_of_later_rows(idem, card, math):
    """These cards let the sign of a zero product move a sum, which the emulator here exaggerates."""
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": card, "IDEM_EMULATE_ZERO_SIGNS": "1"}
    only = "gdn/chunks,attention/head-64/group-3/chunks"
    report = idem("check", "--device", "hip", "--math", math, "--only", only, env=env).stdout
    assert report.endswith("2 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize(("card", "moves"), [("gfx1100", True), ("gfx1201", False)])
def test_the_emulated_signs_of_zeros_move_sums(idem, card, moves):
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "IDEM_EMULATE": card, "IDEM_EMULATE_ZERO_SIGNS": "1"}
    idem(
        "check",
        "--device",
        "hip",
        "--math",
        "f16",
        "--only",
        "matmul/F16/integers",
        env=env,
        status=int(moves),
    )


CARDS = ["gfx1030", "gfx1100", "gfx1201"]
# Every type is decoded, and a few go through every shape and row count. The long test leaves nothing out.
OPERATIONS = [
    "embed/",
    "add_norm/",
    "summarize/vocabulary-259",
    "sample/vocabulary-259",
    "gdn/",
    "attention/",
    "streams/",
    "ple/",
    "qsa/",
]
OPERATIONS += ["/integers", "/one-hot", "/widths", "matmul/F16/", "matmul/Q4_K/", "matmul/IQ3_S/", "kv-int8/"]
OPERATIONS += ["/one-type", "moe/Q4_K/", "moe/router/", "moe/counts/"]
# Within a generation the two 16-bit types differ only in conversions and in the instruction's name.
SAMPLE = ["/integers", "Q4_K/widths", "gdn/length-65", "attention/head-64/group-1", "moe/Q4_K/one-type"]
IN_INT8 = ["/integers", "/widths", "Q4_K/", "Q6_K/row-counts", "IQ3_S/"]


def expect_checks(on, card, math, names):
    output = on(card, "check", "--device", "hip", "--math", math, "--only", ",".join(names)).stdout
    passed = dict(re.findall(r"^ok +(\S+): (.*)", output, re.MULTILINE))
    assert all(any(name in check for check in passed) for name in names)
    assert all(
        math == "int8" and "/one-hot" in line for line in re.findall("^skipped.*", output, re.MULTILINE)
    )
    exact = [detail for check, detail in passed.items() if re.fullmatch(r"matmul/\w+/integers", check)]
    assert all(re.match(r"[1-9]\d* values exact", detail) for detail in exact)


@pytest.mark.parametrize(
    ("card", "math", "names"),
    [
        *((card, "bf16" if card == "gfx1100" else "f16", OPERATIONS) for card in CARDS),
        ("gfx1100", "f16", SAMPLE),
        ("gfx1201", "bf16", SAMPLE),
        *((card, "int8", IN_INT8) for card in CARDS),
    ],
)
def test_operations(on, card, math, names):
    expect_checks(on, card, math, names)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("model", "math", "cut"), [("tiny-plain", "int8", "batch-in-chunks"), ("tiny-next", "f16", "chunk-7")]
)
def test_models_against_the_cpu_and_the_promise(on, card, model, math, cut):
    """In int8 math the model is quantized."""
    expect_checks(on, card, math, [f"promise/{model}/{name}" for name in ("near-cpu-f32", cut)])


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("shape", ["tiny", "tiny:q4_k_m"])
def test_scores_are_near_the_cpus_and_survive_a_cut(on, card, shape):
    """f16 keeps 11 bits, and logits reach about 8. A wrong order of heads or rows is off by 0.5 or more."""

    def score(*options):
        return on(card, "score", "--shape", shape, *options, stdin=json.dumps(list(range(300, 320))))

    whole, on_cpu = score("--math", "f16"), json.loads(score("--math", "f32").stdout)
    assert json.loads(whole.stdout)["logprobs"][1:] == pytest.approx(on_cpu["logprobs"][1:], abs=0.05)
    assert score("--math", "f16", "--chunk", 19).stdout == whole.stdout
    assert whole.stderr.count(NOTICE) == 1


@pytest.mark.long
@pytest.mark.parametrize("card", CARDS)
def test_the_owners_whole_check(on, card):
    assert re.search(r"^[1-9]\d* passed, 0 failed", on(card, "check", "--device", "hip").stdout, re.MULTILINE)
