"""Compares the drafts that idem accepts with those that PyTorch would, on a model of train_small.py.

Each prompt is a piece of the held-out text. idem answers it cold, and again from its cache.
"""

import argparse
import json
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from report.networks import default_device
from tokenizers import Tokenizer
from train_small import Network

DEPTH = 3


def load(directory: Path, device: str) -> Any:
    network = Network(eos_token_id=0)
    tensors = safetensors.torch.load_file(directory / "model.safetensors")
    named = {
        name if name.startswith("mtp.") else f"target.{name}": values for name, values in tensors.items()
    }
    network.load_state_dict(named | {"target.lm_head.weight": tensors["model.embed_tokens.weight"]})
    return network.to(device).eval()


@torch.no_grad()
def count_drafts(network: Any, ids: torch.Tensor, n_prompt: int) -> tuple[int, int]:
    """How many greedy drafts would be accepted and proposed while these ids are generated."""
    hidden = network.target.model(ids[None], use_cache=False).last_hidden_state
    n_known, n_accepted, n_proposed = n_prompt + 1, 0, 0
    while n_known + 1 < len(ids):
        depth, rows, n_right = min(DEPTH, len(ids) - n_known - 1), hidden[:, : n_known - 1], 0
        while n_right < depth:
            last = network.draft(ids[None, 1 : n_known + n_right], rows)[:, -1:]
            if network.target.lm_head(last).argmax() != ids[n_known + n_right]:
                break
            rows, n_right = torch.cat([rows, last], 1), n_right + 1
        n_known, n_accepted, n_proposed = n_known + n_right + 1, n_accepted + n_right, n_proposed + depth
    return n_accepted, n_proposed


def read_counts(url: str) -> torch.Tensor:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        metrics = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
    return torch.tensor(
        [int(metrics[f"idem_{name}_total"]) for name in ("draft_accepted", "draft_proposed", "tokens_reused")]
    )


def answer(url: str, prompts: list[list[int]], **settings: object) -> tuple[list[list[int]], list[int]]:
    """The replies, and the drafts that they accepted and proposed, and the tokens that they reused."""
    before, replies = read_counts(url), []
    for prompt in prompts:
        body = {"prompt": prompt, "ignore_eos": True, "return_token_ids": True} | settings
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            replies.append(json.load(response)["choices"][0]["token_ids"])
    return replies, (read_counts(url) - before).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--idem", default="build/idem")
    parser.add_argument("--serve", default="", help="more options of `idem serve`")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    args = parser.parse_args()
    text = (args.directory / "held_out.txt").read_text("utf-8")
    ids = Tokenizer.from_file(str(args.directory / "tokenizer.json")).encode(text).ids
    prompts = [ids[200 * i : 200 * i + 130 + 7 * i] for i in range(args.prompts)]
    command = [
        args.idem,
        "serve",
        "-m",
        args.directory,
        "--port",
        "0",
        "--draft",
        "mtp",
        *shlex.split(args.serve),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().strip()
            replies, cold = answer(url, prompts, temperature=0, max_tokens=args.tokens)
            again, cached = answer(url, prompts, temperature=0, max_tokens=args.tokens)
            _, sampled = answer(
                url, prompts, temperature=1, top_k=20, top_p=0.95, seed=0, max_tokens=args.tokens
            )
        finally:
            server.terminate()
    device = default_device()
    network = load(args.directory, device)
    counts = [
        count_drafts(network, torch.tensor(p + r, device=device), len(p))
        for p, r in zip(prompts, replies, strict=True)
    ]
    expected = [sum(column) for column in zip(*counts, strict=True)]
    for name, (n_accepted, n_proposed, *n_reused) in [
        ("PyTorch", expected),
        ("cold", cold),
        ("cached", cached),
        ("sampled", sampled),
    ]:
        print(
            f"{name}: accepted {n_accepted} of {n_proposed} drafts",
            *(f"after reusing {n} tokens" for n in n_reused),
        )
    if again != replies or not cold[:2] == cached[:2] == expected:
        sys.exit("the greedy counts differ")


if __name__ == "__main__":
    main()
