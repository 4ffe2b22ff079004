"""Images on the command line and from Python."""

import json

import pytest
from conftest import BUILD
from idem_llm import LLM, Error, Sampling
from towers import data_url, image_part, in_base64, noise, save

MODEL = ["--shape", "tiny:f32", "--device", "cpu"]
DRAW = ["--seed", 1, "--max-tokens", 5]
PICTURE = noise(200, 130)
FILES = [save(PICTURE), save(noise(70, 90, 1), "JPEG")]
TAGS = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture
def paths(tmp_path):
    for i, file in enumerate(FILES):
        (tmp_path / f"{i}.img").write_bytes(file)
    return [tmp_path / "0.img", tmp_path / "1.img"]


@pytest.fixture
def reply(idem, paths):
    return json.loads(
        idem("run", *MODEL, *DRAW, "--json", "--image", paths[0], "--image", paths[1], "Why?").stdout
    )


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


def test_run_batch_and_verify_agree(idem, reply):
    assert reply["images"] == list(map(in_base64, FILES))
    prompt = f"<|im_start|>user\n{TAGS * 2}Why?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    lines = [
        {"messages": asking(*map(image_part, FILES))},
        {"prompt": prompt, "images": list(map(data_url, FILES))},
        {"ids": reply["prompt_ids"], "images": reply["images"]},
    ]
    batch = idem(
        "run",
        *MODEL,
        *DRAW,
        "--batch",
        "-",
        stdin="\n".join(json.dumps(line | {"seed": 1}) for line in lines),
    )
    assert list(map(json.loads, batch.stdout.splitlines())) == [reply] * 3
    idem("verify", *MODEL, stdin=batch.stdout)
    idem(
        "verify",
        *MODEL,
        stdin=json.dumps(reply | {"images": [in_base64(save(noise(200, 130, 7))), reply["images"][1]]}),
        status=1,
    )
    scored = idem("score", *MODEL, stdin=json.dumps(lines[0] | {"completion": reply["ids"]}))
    assert json.loads(scored.stdout)["logprobs"][-len(reply["ids"]) :] == reply["logprobs"]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ({"prompt": "a", "images": [data_url(FILES[0])]}, "once for each of its 1 images, and has 0"),
        ({"ids": [1, 997, 2], "images": [data_url(FILES[0])]}, "has 24 tokens, but the prompt has 1"),
        ({"ids": [997] * 25, "images": [data_url(FILES[0])]}, "at position 24 of the prompt has no image"),
        ({"prompt": TAGS, "images": ["a.png"]}, "by a path"),
        ({"messages": asking(), "images": []}, "a part of a message"),
        (
            {"messages": [{"role": "system", "content": [image_part(FILES[0])]}]},
            "neither a user's nor a tool's",
        ),
    ],
)
def test_bad_lines(idem, line, phrase):
    assert phrase in json.loads(idem("score", *MODEL, stdin=json.dumps(line), status=1).stdout)["error"]


def test_bad_files_and_options(idem, paths, tmp_path):
    paths[1].write_bytes(FILES[1][:-50])
    for path, phrase in [
        (paths[1], "cut short"),
        (tmp_path, "directory"),
        (tmp_path / "no", "No such"),
        ("/dev/zero", "at most"),
    ]:
        message = idem("run", *MODEL, "--image", path, "a", status=1).stderr
        assert f"{path}: " in message and phrase in message
    assert (
        "cannot see images" in idem("run", "--shape", "tiny-plain", "--image", paths[0], "a", status=1).stderr
    )
    assert "--no-vision" in idem("run", *MODEL, "--no-vision", "--image", paths[0], "a", status=2).stderr


def test_bench_times_the_tower(idem, paths):
    [row] = json.loads(
        idem("bench", *MODEL, "--image", paths[0], "--prompt", 30, "--profile", "--json").stdout
    )
    assert {stage["stage"]: stage["calls"] for stage in row["profile"]["prefill"]}["tower attention"] == 2


@pytest.mark.skipif(not (BUILD / "emulator/libcuda.so.1").exists(), reason="the emulator needs x86-64")
def test_several_cards_and_little_memory(idem):
    env = {"LD_LIBRARY_PATH": str(BUILD / "emulator"), "IDEM_EMULATE": "sm_86,sm_86"}
    model = ["--shape", "tiny-next", "--context", 64, "--sequences", 1, "--no-cache"]
    line = json.dumps({"prompt": f"a{TAGS}b", "images": [data_url(FILES[1])]})

    def run(*args, **options):
        return idem(*args, *model, env=env, stdin=line, **options)

    alone = run("score", "--device", "cuda").stdout
    assert run("score", "--device", "cuda:0,cuda:1", "--chunk", 8).stdout == alone
    plan = json.loads(
        run(
            "info", "--json", "--draft", "off", "--no-vision", "--device", "cuda", "--gpu-memory", "2G"
        ).stdout
    )["plan"]
    tight = ["--device", "cuda", "--gpu-memory", plan["driver_bytes"] + plan["total_bytes"] + 4096]
    refused = run("score", *tight, status=1)
    assert "--vision loads it" in refused.stderr and "not loaded" in refused.stdout
    assert run("score", *tight, "--vision").stdout == alone


@pytest.mark.usefixtures("library")
def test_python(reply, paths):
    second = {"type": "image", "image": FILES[1]}
    firsts = [
        image_part(FILES[0]),
        *({"type": "image", "image": image} for image in (FILES[0], paths[0], PICTURE)),
    ]
    with LLM(shape="tiny:f32", device="cpu") as llm:
        replies = llm.chat([asking(first, second) for first in firsts], Sampling(seed=1, max_tokens=5))
        assert all(found.to_dict()["ids"] == reply["ids"] for found in replies)
        assert llm.statistics()["n_encoded_images"] == 2
        assert all(llm.verify([*replies, reply]))
        [score] = llm.score([asking(firsts[0], second)], [reply["ids"]])
        assert score.logprobs.tobytes() == replies[0].logprobs.tobytes()
        for image, phrase in [
            (str(paths[0]), "no URL or path"),
            (b"text", "no image"),
            (None, "must be bytes"),
        ]:
            with pytest.raises(Error, match=phrase):
                llm.chat([asking({"type": "image", "image": image})])
