"""A random draft (MTP) layer for a small Model, and its logits by transformers' own layers."""

import shutil
import subprocess

import numpy as np
import safetensors.numpy
from models import Gguf, Model

N_STEPS = 3  # as tests/tools/draft_logits.c takes


class DraftLayer:
    """`block` is a model of one attention layer. Its layer and its last norm are the draft layer's."""

    def __init__(self, target, folder):
        self.target, self.has_streams = target, hasattr(target.config, "hc_count")
        one_layer = {"num_hidden_layers": 1, "layer_types": target.config.layer_types[-1:]}
        self.block = Model(
            folder, target.family, **one_layer, **{"ple_layer_ids": []} if self.has_streams else {}
        )
        width, rng = target.config.hidden_size, np.random.default_rng(2)
        shapes = {
            "pre_fc_norm_embedding": (width,),
            "pre_fc_norm_hidden": (width * (target.config.hc_count if self.has_streams else 1),),
            "fc": (width, 2 * width),
        }
        self.inlet = {
            name: (0.15 * rng.standard_normal(shape)).astype(np.float32) for name, shape in shapes.items()
        }

    def tensors(self):
        """By their names in the published checkpoints."""
        own = dict(self.inlet)
        if self.has_streams:
            own["fc_embedding"], own["fc_hidden"] = np.split(own.pop("fc"), 2, axis=1)
        own = {f"{name}.weight": values for name, values in own.items()}
        for name, values in self.block.weights.items():
            if "embed_tokens" not in name and "lm_head" not in name:
                own[name.removeprefix("model.")] = values
        return {f"mtp.{name}": np.ascontiguousarray(values) for name, values in own.items()}

    def write_directory(self, directory, prefix="", without=None):
        shutil.copytree(self.target.directory, directory)
        path = directory / "model.safetensors"
        own = {prefix + name: values for name, values in self.tensors().items() if name != without}
        safetensors.numpy.save_file(safetensors.numpy.load_file(path) | own, path, {"format": "pt"})
        return directory

    def _gguf_tensors(self):
        block = f"blk.{self.target.config.num_hidden_layers}."
        tensors = {
            block + "nextn.eh_proj.weight": self.inlet["fc"],
            block + "nextn.enorm.weight": self.inlet["pre_fc_norm_embedding"] + 1,
            block + "nextn.hnorm.weight": self.inlet["pre_fc_norm_hidden"] + 1,
        }
        renamed = {"blk.0.": "", "output_norm": "nextn.shared_head_norm", "output_hc": "nextn.hc_head"}
        for name, values in self.block.gguf_tensors().items():
            tensors |= {
                block + name.replace(old, new): values for old, new in renamed.items() if name.startswith(old)
            }
        return tensors

    def to_gguf(self, is_side_file=False):
        whole = self.target.to_gguf()
        counts = {
            "{arch}.block_count": self.target.config.num_hidden_layers + 1,
            "{arch}.nextn_predict_layers": 1,
        }
        tensors = ({} if is_side_file else whole.tensors) | self._gguf_tensors()
        return Gguf(whole.architecture, whole.keys | counts, tensors, whole.tokenizer, whole.pre)

    def _run(self, network, **inputs):
        """What the head reads, and what a draft layer reads, for each row."""
        seen = []
        if self.has_streams:
            hook = network.model.hyper_connection_mixer.register_forward_pre_hook(
                lambda _, given: seen.append(given[0])
            )
        last = network.model(**inputs, use_cache=False).last_hidden_state[0]
        if self.has_streams:
            hook.remove()
        return last.numpy(), (seen[0][0].flatten(1) if seen else last).numpy()

    def hidden_rows(self, ids):
        import torch

        with torch.no_grad():
            return self._run(self.target.network(), input_ids=torch.tensor([ids]))[1]

    def run_cells(self, embeddings, hidden):
        """Cell t pairs row t of each. Returns what `_run` does."""
        import torch

        def norm(rows, name):
            return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-6) * (1 + self.inlet[name])

        streams = norm(hidden, "pre_fc_norm_hidden").reshape(len(hidden), -1, embeddings.shape[1])
        tokens = np.broadcast_to(norm(embeddings, "pre_fc_norm_embedding")[:, None], streams.shape)
        residual = torch.tensor(np.concatenate([tokens, streams], -1) @ self.inlet["fc"].T).flatten(1)[None]
        network = self.block.network()
        network.model.layers[0].register_forward_pre_hook(lambda _, given: (residual, *given[1:]))
        with torch.no_grad():
            return self._run(network, input_ids=torch.zeros(1, len(hidden), dtype=torch.long))

    def logits(self, ids, run_cells=None):
        """[N_STEPS][n_vocab], of greedy drafts after `ids`."""
        table = self.target.weights["model.embed_tokens.weight"]
        ids, hidden, steps = list(ids), self.hidden_rows(ids[:-1]), []
        for _ in range(N_STEPS):
            last, onward = (run_cells or self.run_cells)(table[ids[1:]], hidden)
            steps.append(self.target.weights["lm_head.weight"] @ last[-1])
            ids.append(int(steps[-1].argmax()))
            hidden = np.concatenate([hidden, onward[-1:]])
        return np.array(steps)


def draft_logits(build, path, ids, device="cpu", env=None):
    command = [build / "tests/draft_logits", path, device, *map(str, ids)]
    return np.frombuffer(subprocess.check_output(command, env=env), np.float32).reshape(N_STEPS, -1)
