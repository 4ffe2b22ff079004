"""One fingerprint, one result: it covers a whole n-gram table, and all that turns a request into a reply."""

import json
import os
import shutil
import time

import pytest
import vocabulary
from models import edit_header, edit_json

MIB = 1 << 20
TABLE_BYTES = 512 * MIB


def fingerprint(idem, path, **env):
    return json.loads(idem("info", "-m", path, "--device", "cpu", "--json", env=env).stdout)["fingerprint"]


@pytest.fixture
def large_table(models, tmp_path):
    """A model whose table ends in a hole of 512 MiB, at the end of this file."""
    directory = shutil.copytree(models("qwen4_exp").directory, tmp_path / "model")
    path = directory / "model.safetensors"

    def add_shard(header):
        end = max(entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry)
        shard = {"dtype": "F32", "shape": [TABLE_BYTES // 128, 32], "data_offsets": [end, end + TABLE_BYTES]}
        header["model.layers.1.ple.ple_embedding.ngram_embedding.shard_12.weight"] = shard

    edit_header(path, add_shard)
    os.truncate(path, path.stat().st_size + TABLE_BYTES)
    return path


def test_a_large_table_is_read_once_and_wholly(idem, large_table, tmp_path):
    def current(cache=tmp_path / "cache"):
        return fingerprint(idem, large_table.parent, XDG_CACHE_HOME=str(cache))

    time.sleep(2)  # a file that was written more recently is not remembered
    first = current()
    (entry,) = (tmp_path / "cache/idem/digests").iterdir()
    version, digest = entry.read_text().splitlines()
    assert version == "idem table digest 1" and current() == first

    entry.write_text(f"{version}\n{'0' * 16}\n")
    assert current() != first, "the table was read again"
    for unusable in [f"idem table digest 2\n{'0' * 16}\n", f"{version}\n{digest[:9]}"]:
        entry.write_text(unusable)
        assert current() == first
    assert entry.read_text() == f"{version}\n{digest}\n"
    assert current(cache=large_table) == first  # nothing can be written below a file

    before = large_table.stat()
    with large_table.open("r+b") as file:
        file.seek(-100 * MIB - 70_000, os.SEEK_END)
        file.write(b"\1")
    os.utime(large_table, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert current() != first


def swap_merges(directory):
    content = json.loads((directory / "tokenizer.json").read_text())
    merges = content["model"]["merges"]
    merges[0], merges[1] = merges[1], merges[0]
    edit_json(directory / "tokenizer.json", **content)


def swap_ids(directory):
    content = json.loads((directory / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    edit_json(directory / "tokenizer.json", **content)


def close_each_text(directory):
    import tokenizers

    tag, tokenizer = "<|endoftext|>", tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    tags = [(tag, tokenizer.token_to_id(tag))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"$A {tag}", special_tokens=tags)
    tokenizer.save(str(directory / "tokenizer.json"))


def test_all_that_reaches_a_reply_but_not_the_logits(idem, models, tmp_path):
    def generation(**fields):
        return lambda directory: edit_json(directory / "generation_config.json", **fields)

    settings = {"temperature": 0.5, "top_p": 0.5, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "eos_token_id": [7]}
    changes = [
        lambda directory: None,
        swap_merges,
        swap_ids,
        close_each_text,
        lambda directory: edit_json(directory / "tokenizer.json", normalizer=None),
        lambda directory: (directory / "chat_template.jinja").write_text(vocabulary.TEMPLATES["qwen3.6"]),
        lambda directory: (directory / "chat_template.jinja").write_text(
            vocabulary.TEMPLATES["qwen3.6"] + " "
        ),
        lambda directory: edit_json(directory / "tokenizer_config.json", bos_token="<|im_start|>"),
        lambda directory: edit_json(directory / "config.json", max_position_embeddings=4096),
        lambda directory: edit_json(directory / "open_jev_export.json", temperature=1),
        lambda directory: edit_json(directory / "open_jev_export.json", temperature=2),
        *(generation(**{key: value}) for key, value in settings.items()),
    ]
    found = []
    for number, change in enumerate(changes):
        directory = shutil.copytree(models("qwen3").directory, tmp_path / str(number))
        change(directory)
        found.append(fingerprint(idem, directory))
    assert len(set(found)) == len(changes)
    assert len({text.partition("-")[0] for text in found}) == 1  # the weights' part
    assert found[0] == fingerprint(idem, models("qwen3").directory)
