"""A real model that recites given replies, so that tool calls can be tested without trained weights.

Each piece of a reply is a token of its own, with a dimension of its own, from which the output head predicts
the next piece. No merge leads to these tokens, so a prompt never holds one, and any prompt starts a reply.
"""

import dataclasses
import itertools
import json
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
import vocabulary

HEAD = 64
NEXT, PULL = 100, 60  # logits: of the next piece, and what draws the first token to another reply


@dataclasses.dataclass
class Scripted:
    directory: Path
    first_ids: dict

    def pick(self, reply):
        """The logit_bias under which this reply comes, in place of the first."""
        return {str(self.first_ids[reply]): PULL}


def _cut(reply, vocab):
    """Adds uneven pieces, which cross tags and characters, to the vocabulary. Returns their ids."""
    alphabet = gguf.vocab.bytes_to_unicode()
    rest, pieces = "".join(alphabet[byte] for byte in reply.encode()), []
    for length in itertools.cycle([7, 3, 11, 5]):
        while rest[:length] in [*vocab, *pieces] and length < len(rest):
            length += 1
        pieces.append(rest[:length])
        if not (rest := rest[length:]):
            break
    while pieces[-1] in [*vocab, *pieces[:-1]]:
        pieces[-2:] = [pieces[-2] + pieces[-1]]
    return [vocab.setdefault(piece, max(vocab.values()) + 1) for piece in pieces]


def write_model(directory, replies, after_result=None, template=vocabulary.TEMPLATES["qwen3.6"]):
    """It gives replies[0], or `after_result` if the prompt holds the result of a tool."""
    tokenizer = vocabulary.train()
    vocabulary.write_directory(directory, tokenizer, template)
    data = json.loads((directory / "tokenizer.json").read_text("utf-8"))
    vocab = data["model"]["vocab"] = tokenizer.get_vocab()
    n_ordinary = len(vocab)
    chains = {reply: _cut(reply, vocab) for reply in replies}
    (directory / "tokenizer.json").write_text(json.dumps(data))

    # The first four dimensions: always on, a prompt's token, <tool_response>, and "that tag was seen".
    width = -(-(4 + len(vocab) - n_ordinary) // HEAD) * HEAD
    place = {token: 4 + token - n_ordinary for token in range(n_ordinary, len(vocab))}
    place[tokenizer.token_to_id("<tool_response>")] = 2
    embedding, head = np.zeros((2, len(vocab), width), np.float32)
    for token in range(len(vocab)):
        embedding[token, [0, place.get(token, 1)]] = 1
    for reply, ids in chains.items():
        head[ids[0], 1] = NEXT if reply == replies[0] else NEXT - PULL / 2
        head[ids[0], 3] = PULL * (reply == after_result)
        for token, following in itertools.pairwise([*ids, tokenizer.token_to_id("<|im_end|>")]):
            head[following, place[token]] = NEXT

    # One head looks for the tag, along the pair of dimensions that the rotation turns least.
    query, key, value = np.zeros((3, HEAD, width), np.float32)
    query[HEAD - 1, 0] = key[HEAD - 1, 2] = 16
    value[0, 2] = 1
    output = np.zeros((width, HEAD), np.float32)
    output[3, 0] = after_result is not None
    norm = np.full(width, np.sqrt(2 / width), np.float32)  # leaves two ones as they are
    layer = {f"self_attn.{name}_proj": w for name, w in zip("qkvo", [query, key, value, output], strict=True)}
    layer |= {"mlp.gate_proj": 0 * value, "mlp.up_proj": 0 * value, "mlp.down_proj": 0 * output}
    layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    tensors = {f"model.layers.0.{name}.weight": w for name, w in layer.items()}
    tensors |= {"model.embed_tokens.weight": embedding, "model.norm.weight": norm, "lm_head.weight": head}
    safetensors.numpy.save_file(
        {name: w.copy() for name, w in tensors.items()}, directory / "model.safetensors"
    )
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": HEAD}
    config |= {"vocab_size": len(vocab), "hidden_size": width, "intermediate_size": HEAD, "rope_theta": 1e9}
    config |= {"max_position_embeddings": 1 << 18, "tie_word_embeddings": False}
    (directory / "config.json").write_text(json.dumps(config))
    return Scripted(directory, {reply: ids[0] for reply, ids in chains.items()})


def call(name, **arguments):
    """A call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"
