"""The structs and enums of include/idem.h. tests/e2e/test_mirrors.py has the compiler compare the layouts."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

MAX_TOP, MAX_DEVICES, FINGERPRINT_SIZE = 64, 8, 160
KERNELS = ["auto", "portable"]
MATHS = ["auto", "f32", "f16", "bf16", "int8", "fp8"]
KV_TYPES = ["auto", "int8"]
DRAFTS = ["auto", "off", "lookup", "mtp"]
SWITCHES = {None: 0, True: 1, False: 2}
TAGS_ALL, TAGS_NO_CONTROL = range(2)
PART_REASONING, PART_ANSWER, PART_CALL = range(3)
FINISH_NONE, FINISH_LENGTH, FINISH_STOP, FINISH_ERROR = range(4)
FORMAT_TEXT, FORMAT_JSON, FORMAT_REGEX = range(3)

OnDownload = CFUNCTYPE(None, c_void_p, c_char_p, c_uint64, c_uint64)
OnNotice = CFUNCTYPE(None, c_void_p, c_char_p)
Ids = POINTER(c_int32)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    """Takes a type and the names that have it, as a declaration in C does."""
    return [(name, kind) for kind, names in groups for name in names.split()]


class Error(Structure):
    _fields_ = _fields((c_int, "status"), (c_char * 1024, "message"))


# ---- Models and text ----


class ModelOptions(Structure):
    _fields_ = _fields(
        (c_double, "yarn_factor"),
        (c_char_p, "lora chat_template mtp"),
        (c_bool, "no_mtp"),
        (c_char_p, "mmproj"),
        (c_bool, "no_vision"),
        (c_int32, "max_image_tokens"),
        (OnDownload, "on_download"),
        (OnNotice, "on_notice"),
        (c_void_p, "user"),
    )


class ModelInfo(Structure):
    _fields_ = _fields(
        (c_char_p, "name path"),
        (c_bool, "random"),
        (c_char_p, "architecture"),
        (c_int32, "n_layers n_attention_layers hidden_size ffn_size n_vocab"),
        (c_int32, "n_heads n_kv_heads head_size n_gdn_key_heads n_gdn_value_heads"),
        (c_int32, "n_experts n_chosen_experts expert_size n_streams attention_budget n_ngram_layers"),
        (c_int32, "max_context"),
        (c_uint64, "n_parameters weight_bytes ngram_bytes"),
        (c_char_p, "types ngram_type"),
        (c_uint64, "mtp_bytes"),
        (c_char_p, "mtp_problem"),
        (c_uint64, "vision_bytes"),
        (c_char_p, "vision_problem"),
        (c_int32, "max_image_tokens image_pad_id"),
        (c_bool, "has_tokenizer"),
        (c_char_p, "eos_token bos_token pad_token chat_template closing_token"),
        (c_float, "temperature top_p"),
        (c_int32, "top_k"),
        (c_float, "min_p repetition_penalty presence_penalty frequency_penalty"),
    )


class TextPiece(Structure):
    _fields_ = _fields((c_char_p, "text"), (c_size_t, "n_bytes"), (c_int, "tags"))


class ChatInfo(Structure):
    _fields_ = _fields((c_int, "calls"))


class Message(Structure):
    _fields_ = _fields((c_char_p, "role content reasoning"))


class ImagePlace(Structure):
    _fields_ = _fields((c_size_t, "message offset"))


class ChatOptions(Structure):
    _fields_ = _fields(
        (c_int, "thinking preserve_thinking"),
        (c_char_p, "reasoning_effort"),
        (c_bool, "no_generation_prompt"),
        (c_char_p, "template_kwargs"),
        (POINTER(c_char_p), "names"),
        (POINTER(c_void_p), "images"),
        (POINTER(ImagePlace), "image_places"),
        (c_size_t, "n_images"),
        (c_bool, "continue_final_message late_system_messages lenient"),
    )


class ToolCall(Structure):
    _fields_ = _fields((c_size_t, "message"), (c_char_p, "name arguments"))


class Tools(Structure):
    _fields_ = _fields(
        (POINTER(c_char_p), "definitions"),
        (c_size_t, "n_definitions"),
        (POINTER(ToolCall), "calls"),
        (c_size_t, "n_calls"),
        (c_char_p, "must_call"),
    )


class ReplyOptions(Structure):
    _fields_ = _fields((POINTER(Tools), "tools"), (c_bool, "in_reasoning plain"))


class Part(Structure):
    _fields_ = _fields(
        (c_int, "kind"),
        (c_char_p, "name"),
        (POINTER(c_char), "text"),
        (c_size_t, "n_bytes"),
        (c_bool, "complete"),
        (c_size_t, "n_whole_bytes"),
    )


class GrammarOptions(Structure):
    _fields_ = _fields(
        (c_int, "format"),
        (c_char_p, "text"),
        (ReplyOptions, "reply"),
        (POINTER(c_bool), "strict"),
        (c_bool, "single_call limits_reasoning"),
        (c_int32, "max_reasoning_tokens"),
    )


# ---- Engines and jobs ----


class EngineOptions(Structure):
    _fields_ = _fields(
        (c_char_p, "device"),
        (c_int, "kernels math kv"),
        (c_int32 * MAX_DEVICES, "split"),
        (c_int32, "context chunk max_sequences n_threads"),
        (c_int, "draft"),
        (c_int32, "draft_depth"),
        (c_int, "vision"),
        (c_uint64, "gpu_memory kv_memory cache_memory cache_host_memory"),
        (c_bool, "no_cache"),
        (c_char_p, "cache_dir"),
        (c_uint64, "cache_dir_size"),
        (OnNotice, "on_notice"),
        (c_void_p, "user"),
    )


class Share(Structure):
    _fields_ = _fields(
        (c_char * 128, "device"),
        (c_char * 32, "kernels"),
        (c_uint64, "total_bytes available_bytes streamed_bytes"),
    )


class Plan(Structure):
    _fields_ = _fields(
        (c_char * 128, "device"),
        (c_char * 32, "kernels"),
        (c_char * 8, "math kv"),
        (c_int32, "context chunk max_sequences n_threads"),
        (c_char * 16, "draft"),
        (c_int32, "draft_depth"),
        (c_bool, "vision"),
        (c_uint64, "available_bytes driver_bytes weight_bytes kv_bytes state_bytes scratch_bytes"),
        (c_uint64, "cache_bytes kv_host_bytes cache_host_bytes streamed_bytes"),
        (c_int32, "streamed_layers streamed_expert_layers cached_experts n_devices piece_rows"),
        (c_int32 * MAX_DEVICES, "split"),
        (Share * MAX_DEVICES, "shares"),
        (c_char_p, "notice"),
        (c_uint64, "n_clamped_weights"),
    )


class Statistics(Structure):
    _fields_ = _fields(
        (c_uint64, "n_passes n_read n_generated n_preemptions n_drafted n_accepted n_encoded_images"),
        (c_uint64, "n_reused n_evictions n_spills"),
        (c_uint64, "n_fetched n_saved_bytes n_bad_entries"),
        (c_uint64, "n_expert_uses n_expert_hits n_streamed_bytes"),
        (c_int32, "n_waiting n_running n_pages n_pages_used n_snapshots n_snapshots_used"),
        (c_uint64, "host_bytes"),
        (c_int32, "n_unsaved"),
    )


class Bias(Structure):
    _fields_ = _fields((c_int32, "id"), (c_float, "bias"))


class Request(Structure):
    _fields_ = _fields(
        (Ids, "prompt"),
        (c_size_t, "n_prompt"),
        (c_int32, "max_tokens min_tokens"),
        (c_bool, "ignore_eos"),
        (Ids, "stop_token_ids"),
        (c_size_t, "n_stop_token_ids"),
        (c_char_p, "cache_salt"),
        (POINTER(c_void_p), "images"),
        (c_size_t, "n_images"),
        (POINTER(Bias), "logit_bias"),
        (c_size_t, "n_logit_bias"),
        (c_float, "repetition_penalty presence_penalty frequency_penalty"),
        (c_void_p, "on_mask on_mask_due mask_user"),
        (c_float, "temperature"),
        (c_int32, "top_k"),
        (c_float, "top_p min_p"),
        (c_uint32, "choice"),
        (c_uint64, "seed"),
        (Ids, "replay"),
        (c_size_t, "n_replay"),
        (c_bool, "prompt_logprobs last_hidden"),
        (c_int32, "n_top"),
        (Ids, "last_ids"),
        (c_size_t, "n_last_ids"),
        (c_void_p, "on_logits on_draft user"),
    )


class Choice(Structure):
    _fields_ = _fields((c_int32, "id"), (c_float, "logprob"))


class Result(Structure):
    _fields_ = _fields(
        (c_int, "finish"),
        (Error, "error"),
        (c_size_t, "n_prompt n_tokens n_read n_cached n_saturated n_drafted n_accepted"),
        (Ids, "ids"),
        (POINTER(c_float), "logprobs"),
        (POINTER(Choice), "top"),
        (Ids, "drawn"),
        (POINTER(c_float), "last_hidden last_logits"),
    )
