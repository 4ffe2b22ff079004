"""What loads: the variants of a GGUF file, defaults, and files without a tokenizer."""

import json
import shutil

import numpy as np
import pytest
import vocabulary
from models import edit_json, random_ids

LINE = json.dumps({"ids": random_ids(20)}) + "\n"


def describe(idem, path, *options):
    return json.loads(idem("info", "-m", path, "--device", "cpu", "--json", *options).stdout)


def bits(idem, path):
    """The scores as printed, which read back to the same f32, and the fingerprint."""
    scored = json.loads(idem("score", "-m", path, "--device", "cpu", stdin=LINE).stdout)
    return scored["logprobs"], scored["fingerprint"]


def draft_counted(file):
    file.keys["{arch}.block_count"] += 1
    file.keys["{arch}.nextn_predict_layers"] = 1


def draft_present(file):
    draft_counted(file)
    file.tensors |= {
        n.replace("blk.3.", "blk.4."): v for n, v in file.tensors.items() if n.startswith("blk.3.")
    }
    file.tensors["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


def fused(file):
    for layer in range(3):
        for whole, parts in {
            "attn_qkv_gate": "attn_qkv attn_gate",
            "ssm_beta_alpha": "ssm_beta ssm_alpha",
        }.items():
            rows = [file.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts.split()]
            file.tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(rows)


def ollama(file):
    file.keys["{arch}.attention.head_count_kv"] = [0, 0, 0, 2]
    file.keys["{arch}.rope.dimension_sections"] = [11, 11, 10]
    file.keys |= {"{arch}.mrope_sections": [11, 11, 10], "{arch}.rope.mrope_interleaved": True}
    file.keys |= {"{arch}.vision.block_count": 27, "{arch}.image_token_id": 9}
    file.keys["{arch}.ssm.v_head_reordered"] = True
    file.tensors = {name.removesuffix(".bias"): values for name, values in file.tensors.items()}
    file.tensors["v.blk.0.attn_q.bias"] = file.tensors["mtp.norm.weight"] = np.ones(8, np.float32)


def ollama_kinds_only_in_the_list(file):
    ollama(file)
    file.keys["{arch}.full_attention_interval"] = 2


def with_notes(file):
    file.keys |= {
        "uploader.quantized_by": "someone",
        "quantize.imatrix.chunks_count": 80,
        "{arch}.pooling_type": 3,
    }


def merged_from_parts(file):
    file.keys |= {"split.count": 0, "split.no": 0, "split.tensors.count": len(file.tensors)}


@pytest.fixture(scope="module")
def plain_bits(idem, models, tmp_path_factory):
    return bits(idem, models("qwen3_5").to_gguf().write(tmp_path_factory.mktemp("plain") / "m.gguf", "Q8_0"))


@pytest.mark.parametrize(
    "change",
    [
        draft_counted,
        draft_present,
        fused,
        ollama,
        ollama_kinds_only_in_the_list,
        with_notes,
        merged_from_parts,
    ],
)
def test_gguf_variant_gives_the_same_bits(idem, models, plain_bits, tmp_path, change):
    file = models("qwen3_5").to_gguf()
    change(file)
    assert bits(idem, file.write(tmp_path / "m.gguf", "Q8_0")) == plain_bits


def test_any_part_opens_a_split_model(idem, models, plain_bits, tmp_path):
    models("qwen3_5").to_gguf().write(tmp_path / "modèle à 100%s.gguf", "Q8_0", tensors_per_part=30)
    parts = sorted(tmp_path.iterdir())
    assert [bits(idem, part) for part in parts] == [plain_bits] * 3


def test_both_formats_of_a_llama_share_a_fingerprint(idem, models, tmp_path):
    model = models("llama")
    assert bits(idem, model.to_gguf().write(tmp_path / "m.gguf")) == bits(idem, model.directory)


def test_older_config_spelling_and_byte_order_mark(idem, models, tmp_path):
    model = models("llama")
    shutil.copytree(model.directory, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=100000, rope_scaling=None)
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "config.json").read_bytes())
    assert bits(idem, tmp_path) == bits(idem, model.directory)

    scaling = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8192, "beta_fast": 32}
    shutil.copy(model.directory / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", rope_theta=100000, rope_scaling=scaling)
    stretched = describe(idem, tmp_path)
    assert stretched["model"]["max_context"] == 16384
    assert stretched["fingerprint"] == describe(idem, model.directory, "--yarn", 2)["fingerprint"]


def test_description(idem, models, tmp_path):
    model = models("qwen3_5")
    found = describe(idem, model.to_gguf().write(tmp_path / "m.gguf", "Q8_0"))["model"]
    n_bytes = {"Q8_0": 0, "F32": 0}
    for values in model.weights.values():
        n_bytes["Q8_0" if values.ndim == 2 else "F32"] += (
            values.size * 34 // 32 if values.ndim == 2 else values.nbytes
        )
    total = sum(n_bytes.values())
    assert found["types"] == ", ".join(f"{name} {size / total:.1%}" for name, size in n_bytes.items())
    assert found["weight_bytes"] == total
    assert found["parameters"] == sum(values.size for values in model.weights.values())
    assert (found["architecture"], found["layers"], found["attention_layers"]) == ("qwen3_5", 4, 1)


def test_recommended_sampling(idem, models, tmp_path):
    def sampling(path):
        found = describe(idem, path)["model"]
        return found["temperature"], found["top_p"], found["top_k"]

    model = models("qwen3")
    assert sampling(model.directory) == (1, 1, 20)  # it has the template of Qwen3.5's small models
    shutil.copytree(model.directory, tmp_path, dirs_exist_ok=True)
    vocabulary.write_directory(tmp_path, model.tokenizer, vocabulary.TEMPLATES["qwen3.6"])
    assert sampling(tmp_path) == (1, 0.95, 20)
    edit_json(tmp_path / "generation_config.json", temperature=0.6, top_k=-1)
    assert sampling(tmp_path) == (0.6, 0.95, 0)
    edit_json(tmp_path / "generation_config.json", do_sample=False)
    assert sampling(tmp_path) == (0, 0.95, 0)
    file = model.to_gguf()
    file.keys |= {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.8, "general.sampling.top_k": 40}
    assert sampling(file.write(tmp_path / "m.gguf")) == (0.7, 0.8, 40)


def test_recommended_penalties_and_min_p(idem, models, tmp_path):
    def sampling(path):
        found = describe(idem, path)["model"]
        return found["min_p"], found["repetition_penalty"], found["presence_penalty"]

    model = models("qwen3")
    assert sampling(model.directory) == (0, 1, 0)
    shutil.copytree(model.directory, tmp_path, dirs_exist_ok=True)
    settings = {"min_p": 0.05, "repetition_penalty": 1.1, "presence_penalty": 1.5}
    turned_off = {"typical_p": 1.0, "num_beams": 1, "suppress_tokens": [], "bad_words_ids": None}
    edit_json(tmp_path / "generation_config.json", **settings, **turned_off)
    assert sampling(tmp_path) == (0.05, 1.1, 1.5)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", repetition_penalty=1.2)
    assert sampling(tmp_path) == (0, 1.2, 0)
    file = model.to_gguf()
    file.keys |= {"general.sampling.min_p": 0.05, "general.sampling.penalty_repeat": 1.1}
    assert sampling(file.write(tmp_path / "m.gguf")) == (0.05, 1.1, 0)
    file.keys["general.sampling.penalty_last_n"] = 0
    assert sampling(file.write(tmp_path / "m.gguf")) == (0.05, 1, 0)


def test_generation_config_names_stop_tokens(idem, models, tmp_path):
    def reply():
        options = ["--device", "cpu", "--raw", "--temperature", 0, "--max-tokens", 3, "--json"]
        return json.loads(idem("run", "-m", tmp_path, *options, "the fox").stdout)["ids"]

    shutil.copytree(models("qwen3").directory, tmp_path, dirs_exist_ok=True)
    unstopped = reply()
    edit_json(tmp_path / "generation_config.json", eos_token_id=[519, unstopped[0]])
    assert len(unstopped) == 3 and reply() == unstopped[:1]


def test_gguf_names_the_end_of_a_turn(idem, models, tmp_path):
    def reply():
        options = ["--device", "cpu", "--raw", "--temperature", 0, "--max-tokens", 3, "--json"]
        return json.loads(idem("run", "-m", file.write(tmp_path / "m.gguf"), *options, "the fox").stdout)[
            "ids"
        ]

    file = models("qwen3").to_gguf()
    unstopped = reply()
    file.keys["tokenizer.ggml.eot_token_id"] = unstopped[0]
    assert len(unstopped) == 3 and reply() == unstopped[:1]


def test_model_without_a_tokenizer_takes_ids(idem, models, tmp_path):
    model = models("llama")
    shutil.copytree(
        model.directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*")
    )
    file = model.to_gguf()
    file.tokenizer = None
    for path in [tmp_path, file.write(tmp_path / "m.gguf")]:
        (scores, fingerprint), (usual_scores, usual) = bits(idem, path), bits(idem, model.directory)
        assert scores == usual_scores
        assert fingerprint != usual and fingerprint.partition("-")[0] == usual.partition("-")[0]
        assert "tokenizer" in idem("tokenize", "-m", path, stdin="text", status=1).stderr
