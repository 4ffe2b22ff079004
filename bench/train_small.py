"""Trains a small Qwen3.5 hybrid and its MTP layer on the Python source at hand, for checks that need trained
weights. It writes a Hugging Face directory, and in it held_out.txt, which the model has not seen.

Two minutes on a GPU give a model that continues Python. On a CPU it only tries the script.
"""

import argparse
import sysconfig
import time
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from report.networks import default_device, train_tokenizer
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

WIDTH, N_VOCAB = 512, 4096
TAGS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
HELD_OUT = "textwrap.py"
FILE_CHARACTERS = 30000  # read from the start of each file
PEAK_RATE, WARM_UP_STEPS, DRAFT_WEIGHT = 2e-3, 40, 0.3


class Effort(NamedTuple):
    n_sequences: int  # of a batch
    length: int
    n_files: int


EFFORTS = {"cuda": Effort(64, 512, 4000), "cpu": Effort(2, 64, 60)}


class Network(torch.nn.Module):
    """A Qwen3.5 of four layers, and an MTP layer whose tensors have the names of the published models'."""

    def __init__(self, eos_token_id: int) -> None:
        super().__init__()
        config = transformers.AutoConfig.for_model(
            "qwen3_5_text",
            vocab_size=N_VOCAB,
            hidden_size=WIDTH,
            intermediate_size=2 * WIDTH,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            linear_num_key_heads=2,
            linear_num_value_heads=6,
            tie_word_embeddings=True,
            mtp_num_hidden_layers=1,
            eos_token_id=eos_token_id,
            rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        )
        self.target = transformers.AutoModelForCausalLM.from_config(config).float()
        norms = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
        attention_layer = qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))
        self.mtp = torch.nn.ModuleDict({name: qwen.Qwen3_5RMSNorm(WIDTH, 1e-6) for name in norms})
        self.mtp["fc"] = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.mtp["layers"] = torch.nn.ModuleList([attention_layer])

    def draft(self, following: torch.Tensor, hidden: torch.Tensor) -> Any:
        """The MTP layer's rows for the head, from hidden rows and the token that follows each."""
        body, mtp = self.target.model, self.mtp
        embeddings = mtp.pre_fc_norm_embedding(body.embed_tokens(following))
        rows = mtp.fc(torch.cat([embeddings, mtp.pre_fc_norm_hidden(hidden)], -1))
        positions = torch.arange(rows.shape[1], device=rows.device).expand(3, len(rows), -1)
        return mtp.norm(mtp.layers[0](rows, position_embeddings=body.rotary_emb(rows, positions)))

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Row t of the first logits predicts token t + 1, and row t of the second token t + 2."""
        hidden = self.target.model(ids, use_cache=False).last_hidden_state
        return self.target.lm_head(hidden), self.target.lm_head(self.draft(ids[:, 1:], hidden[:, :-1]))

    def save(self, directory: Path) -> None:
        self.bfloat16().target.save_pretrained(directory)
        path = directory / "model.safetensors"
        tensors = safetensors.torch.load_file(path) | self.mtp.state_dict(prefix="mtp.")
        copies = {name: values.cpu().clone() for name, values in tensors.items()}  # the file is mapped
        safetensors.torch.save_file(copies, path, {"format": "pt"})


def read_sources(n_files: int) -> list[str]:
    folders = [Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib")]
    paths = sorted({path for folder in folders for path in folder.rglob("*.py") if path.name != HELD_OUT})
    stride = max(1, len(paths) // n_files)
    return [path.read_text("utf-8", errors="ignore")[:FILE_CHARACTERS] for path in paths[::stride]]


def train(network: Any, data: torch.Tensor, effort: Effort, seconds: float) -> None:
    """The learning rate rises over the first steps, and falls to zero over the second half of the time."""
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95))
    start, step, n_reports, device = time.monotonic(), 0, 0, data.device
    while (done := (time.monotonic() - start) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(step / WARM_UP_STEPS, 1, 2 * (1 - done))
        firsts = torch.randint(len(data) - effort.length, (effort.n_sequences, 1), device=device)
        ids = data[firsts + torch.arange(effort.length, device=device)]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss, draft_loss = (
                functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, ahead:].flatten())
                for ahead, logits in enumerate(network(ids), 1)
            )
        (loss + DRAFT_WEIGHT * draft_loss).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if done >= n_reports / 5:
            n_reports += 1
            print(f"step {step}, {done * seconds:.0f} s: loss {loss.item():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seconds", type=float, default=120, help="of training")
    parser.add_argument("--device", choices=EFFORTS, default=default_device())
    args = parser.parse_args()
    if not args.seconds > 0:
        parser.error("--seconds must be above 0")
    transformers.logging.disable_progress_bar()
    args.directory.mkdir(parents=True, exist_ok=True)

    effort = EFFORTS[args.device]
    texts = read_sources(effort.n_files)
    held_out = (Path(sysconfig.get_path("stdlib")) / HELD_OUT).read_text("utf-8")
    tokenizer = train_tokenizer(texts[::8], N_VOCAB - len(TAGS))
    tokenizer.add_special_tokens(TAGS)
    ids = [token for encoded in tokenizer.encode_batch(texts) for token in encoded.ids]

    torch.manual_seed(0)
    network = Network(tokenizer.token_to_id(TAGS[0])).to(args.device)
    train(network, torch.tensor(ids, device=args.device), effort, args.seconds)
    with torch.no_grad():
        unseen = torch.tensor([tokenizer.encode(held_out).ids[: effort.length]], device=args.device)
        target, draft = (logits[0] for logits in network(unseen))
    loss = functional.cross_entropy(target[:-1], unseen[0, 1:])
    agreement = (target[1:].argmax(-1) == draft.argmax(-1)).float().mean()
    print(f"held out: loss {loss:.2f}; the draft is the target's best token at {agreement:.0%} of positions")
    network.save(args.directory)
    tokenizer.save(str(args.directory / "tokenizer.json"))
    (args.directory / "held_out.txt").write_text(held_out, "utf-8")


if __name__ == "__main__":
    main()
