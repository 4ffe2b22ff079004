"""A random vision tower for a small Model, as transformers saves it and as an mmproj file; and images."""

import base64
import copy
import io
import json
import re
from unittest import mock

import numpy as np
import vocabulary
from models import Gguf
from PIL import Image

TAGS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
MIN_PIXELS, MAX_PIXELS = 4 * 1024, 40 * 1024
GGUF_NAMES = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}


def noise(width, height, seed=0):
    """Smooth enough for a lossy format to keep some of it, and with sharp edges."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(coarse.repeat(3, 0).repeat(3, 1)[:height, :width])


def save(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return "data:image/png;base64," + in_base64(file)


def image_part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def image_processor(min_pixels=MIN_PIXELS, max_pixels=MAX_PIXELS):
    import transformers

    size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    return transformers.Qwen2VLImageProcessor(
        size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )


class Tower:
    """`directory` holds the model with its tower, its tokenizer and its preprocessor."""

    def __init__(self, model, directory, head_size=72):
        import torch
        import transformers

        self.model, self.directory, text = model, directory, model.network()
        self.tokenizer = copy.deepcopy(model.tokenizer)
        self.tokenizer.add_special_tokens(TAGS)
        start, end, self.pad = map(self.tokenizer.token_to_id, TAGS)
        self.settings = {"depth": 2, "hidden_size": 4 * head_size, "intermediate_size": 96, "num_heads": 4}
        config = transformers.AutoConfig.for_model(
            text.config.model_type.removesuffix("_text"),
            text_config=text.config.to_dict(),
            vision_config=self.settings | {"out_hidden_size": text.config.hidden_size},
            image_token_id=self.pad,
            vision_start_token_id=start,
            vision_end_token_id=end,
        )
        self.network = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation="eager"
        ).eval()
        self.network.model.language_model.load_state_dict(text.model.state_dict())
        self.network.lm_head.load_state_dict(text.lm_head.state_dict())
        rng = np.random.default_rng(3)
        for name, parameter in self.network.model.visual.named_parameters():
            normal = rng.standard_normal(parameter.shape)
            values = (
                normal / np.sqrt(normal[0].size) if normal.ndim > 1 and "pos" not in name else 0.3 * normal
            )
            parameter.data = torch.tensor(
                values + bool(re.search(r"norm\d?\.weight", name)), dtype=torch.float32
            )
        self.network.save_pretrained(directory)
        vocabulary.write_directory(directory, self.tokenizer)
        (directory / "preprocessor_config.json").write_text(image_processor().to_json_string())

    def mmproj(self):
        keys = {
            "projection_dim": self.model.config.hidden_size,
            "block_count": self.settings["depth"],
            "embedding_length": self.settings["hidden_size"],
            "feed_forward_length": self.settings["intermediate_size"],
            "attention.head_count": self.settings["num_heads"],
            "attention.layer_norm_epsilon": 1e-6,
            "patch_size": 16,
            "spatial_merge_size": 2,
            "image_min_pixels": MIN_PIXELS,
            "image_max_pixels": MAX_PIXELS,
        }
        keys = {f"clip.vision.{key}": value for key, value in keys.items()}
        tensors = {}
        for name, parameter in self.network.model.visual.named_parameters():
            block, stem, kind = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name).groups()
            tensors[f"{f'v.blk.{block}.' if block else ''}{GGUF_NAMES[stem]}.{kind}"] = (
                parameter.detach().numpy()
            )
        frames = tensors["v.patch_embd.weight"]
        tensors |= {"v.patch_embd.weight": frames[:, :, 0], "v.patch_embd.weight.1": frames[:, :, 1]}
        return Gguf(
            "clip", keys | {"general.type": "mmproj", "clip.projector_type": "qwen3vl_merger"}, tensors
        )

    def write_gguf(self, folder):
        """The model and its mmproj file. Returns the model's path."""
        text = self.model.to_gguf()
        text.tokenizer = self.tokenizer
        self.mmproj().write(folder / "mmproj-F32.gguf")
        return text.write(folder / "model-F32.gguf")

    def encode(self, messages):
        """A conversation's ids by transformers, without a reply's start, and the inputs of its images."""
        import transformers
        from transformers.utils.chat_template_utils import render_jinja_template

        parts = [
            part
            for message in messages
            if isinstance(message["content"], list)
            for part in message["content"]
        ]
        images = [
            transformers.image_utils.load_image(part["image_url"]["url"])
            for part in parts
            if "image_url" in part
        ]
        inputs = image_processor()(images, return_tensors="pt")
        [text], _ = render_jinja_template(
            [json.loads(json.dumps(messages))], chat_template=vocabulary.TEMPLATES["qwen3.5-small"]
        )
        counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist())
        return self.tokenizer.encode(
            re.sub(re.escape(TAGS[2]), lambda pad: pad[0] * next(counts), text)
        ).ids, inputs

    def logprobs(self, ids, inputs):
        """As models.network_logprobs."""
        import torch
        from models import network_logprobs

        kinds = (torch.tensor([ids]) == self.pad).int()
        forward = self.network.forward
        with mock.patch.object(
            self.network,
            "forward",
            lambda *given, **named: forward(*given, **named, **inputs, mm_token_type_ids=kinds),
        ):
            return network_logprobs(self.network, ids)
