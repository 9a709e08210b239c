"""quern.h in ctypes. tests/python compares the two."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any

VERSION = "1.0.0"

TOKENIZE_SPECIAL, TOKENIZE_BOS = 1, 2
MEDIA_KINDS = {"image": 1, "audio": 2}
# Enums, by value.
TOOL_CHOICES = ("auto", "none", "required")
EVENT_KINDS = (
    "none",
    "token",
    "text",
    "reasoning",
    "done",
    "tool_call",
    "tool_arguments",
    "progress",
)
FINISHES = ("end", "stop_string", "max_tokens", "context_full", "cancelled")


class ErrorRecord(Structure):
    _fields_ = (
        ("status", c_int),
        ("message", c_char * 1020),
    )


class TokenizerOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("chat_template", c_char_p),
    )


LoadProgress = CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint64)


class Adapter(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("path", c_char_p),
    )


class EngineOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("memory", c_uint64),
        ("gpu_memory", c_uint64),
        ("threads", c_int32),
        ("context", c_int32),
        ("bits", c_int32),
        ("kv_bits", c_int32),
        ("batch_rows", c_int32),
        ("batch_outputs", c_int32),
        ("parallel", c_int32),
        ("profile", c_int32),
        ("cache_dir", c_char_p),
        ("cache_dir_limit", c_uint64),
        ("draft_model", c_char_p),
        ("progress", LoadProgress),
        ("progress_context", c_void_p),
        ("gpu_memory_to_free", c_uint64),
        ("no_mtp", c_int64),
        ("adapters", POINTER(Adapter)),
        ("adapter_count", c_size_t),
        ("bus_rate", c_uint64),
    )


class DeviceInfo(Structure):
    _fields_ = (
        ("device", c_char_p),
        ("device_name", c_char_p),
        ("card", c_int32),
        ("layers", c_int32),
        ("memory_budget", c_uint64),
        ("weight_bytes", c_uint64),
        ("scratch_bytes", c_uint64),
        ("kv_bytes_limit", c_uint64),
        ("experts", c_int32),
        ("expert_slots", c_int32),
    )


class EngineInfo(Structure):
    _fields_ = (
        ("architecture", c_char_p),
        ("device", c_char_p),
        ("device_name", c_char_p),
        ("weight_types", c_char_p),
        ("parameters", c_uint64),
        ("weight_bytes", c_uint64),
        ("step_bytes", c_uint64),
        ("scratch_bytes", c_uint64),
        ("kv_bytes_per_token", c_uint64),
        ("kv_bytes_limit", c_uint64),
        ("memory_budget", c_uint64),
        ("vocabulary", c_int32),
        ("context", c_int32),
        ("layers", c_int32),
        ("threads", c_int32),
        ("batch_rows", c_int32),
        ("parallel", c_int32),
        ("experts", c_int32),
        ("expert_slots", c_int32),
        ("media", c_int32),
        ("image_token", c_int32),
        ("audio_token", c_int32),
        ("width", c_int32),
        ("image_tower_bytes", c_uint64),
        ("audio_tower_bytes", c_uint64),
        ("gpu_expert_slots", c_int32),
        ("gpu_layers", c_int32),
        ("host_memory_budget", c_uint64),
        ("host_weight_bytes", c_uint64),
        ("reserve_limit", c_uint64),
        ("warning", c_char_p),
        ("sequence_bytes", c_uint64),
        ("host_overhead_bytes", c_uint64),
        ("task", c_int),
        ("dimensions", c_int32),
        ("split", POINTER(POINTER(DeviceInfo))),
        ("split_count", c_int32),
        ("disk_layers", c_int32),
    )


class EngineStats(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("steps", c_uint64),
        ("prompt_tokens", c_uint64),
        ("cached_tokens", c_uint64),
        ("generated_tokens", c_uint64),
        ("kv_bytes_active", c_uint64),
        ("kv_bytes_cached", c_uint64),
        ("running", c_int32),
        ("waiting", c_int32),
        ("expert_hits", c_uint64),
        ("expert_misses", c_uint64),
        ("expert_bytes_read", c_uint64),
        ("expert_wait_seconds", c_double),
        ("cache_dir_errors", c_uint64),
        ("gpu_expert_hits", c_uint64),
        ("gpu_expert_misses", c_uint64),
        ("gpu_expert_bytes_copied", c_uint64),
        ("gpu_expert_wait_seconds", c_double),
        ("preemptions", c_uint64),
    )


class TokenScore(Structure):
    _fields_ = (
        ("token", c_int32),
        ("value", c_float),
    )


class Media(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("kind", c_int),
        ("name", c_char_p),
        ("data", c_char_p),
        ("data_size", c_size_t),
        ("embeddings", POINTER(c_float)),
        ("embedding_rows", c_size_t),
    )


class Request(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("chat", c_char_p),
        ("stop", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("logit_bias", POINTER(TokenScore)),
        ("logit_bias_count", c_size_t),
        ("seed", c_uint64),
        ("max_tokens", c_int32),
        ("ignore_end", c_int32),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("logprobs", c_int32),
        ("top_logprobs", c_int32),
        ("no_reuse", c_int32),
        ("response_schema", c_char_p),
        ("thinking_budget", c_size_t),
        ("tool_name", c_char_p),
        ("tool_choice", c_int),
        ("max_calls", c_int32),
        ("no_draft", c_int64),
        ("media", POINTER(Media)),
        ("media_count", c_size_t),
        ("image_budget", c_size_t),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("bad_words", POINTER(c_char_p)),
        ("bad_word_count", c_size_t),
        ("cache_salt", c_char_p),
        ("penalty_window", c_size_t),
        ("progress", c_int64),
        ("response_regex", c_char_p),
        ("response_choices", POINTER(c_char_p)),
        ("response_choice_count", c_size_t),
        ("adapter", c_char_p),
    )


class Event(Structure):
    _fields_ = (
        ("kind", c_int),
        ("seconds", c_double),
        ("text", c_void_p),
        ("text_length", c_size_t),
        ("token", c_int32),
        ("logprob", c_float),
        ("top_logprobs", POINTER(TokenScore)),
        ("top_logprob_count", c_int32),
        ("finish", c_int),
        ("prompt_tokens", c_int32),
        ("cached_tokens", c_int32),
        ("generated_tokens", c_int32),
        ("prefill_seconds", c_double),
        ("decode_seconds", c_double),
        ("call_index", c_int32),
        ("matched_tokens", c_int32),
        ("expert_hits", c_uint64),
        ("expert_misses", c_uint64),
        ("expert_bytes_read", c_uint64),
        ("expert_wait_seconds", c_double),
        ("drafted_tokens", c_int32),
        ("accepted_tokens", c_int32),
        ("media_tokens", c_int32),
        ("encoded_tokens", c_int32),
        ("encode_seconds", c_double),
        ("gpu_expert_hits", c_uint64),
        ("gpu_expert_misses", c_uint64),
        ("gpu_expert_bytes_copied", c_uint64),
        ("gpu_expert_wait_seconds", c_double),
        ("preemptions", c_int32),
        ("unfinished_call", c_int32),
        ("computed_tokens", c_int32),
    )


CancelCheck = CFUNCTYPE(c_int, c_void_p)


class Text(Structure):
    _fields_ = (
        ("text", c_char_p),
        ("tokens", POINTER(c_int32)),
        ("length", c_size_t),
    )


class EmbedRequest(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("texts", POINTER(Text)),
        ("text_count", c_size_t),
        ("query", POINTER(Text)),
        ("prompt", c_char_p),
        ("prompt_name", c_char_p),
        ("dimensions", c_int32),
        ("truncate", c_int32),
        ("unnormalized", c_int64),
        ("cancelled", CancelCheck),
        ("context", c_void_p),
    )


class EmbedUsage(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_size_t),
        ("truncated", c_size_t),
        ("failed_text", c_size_t),
    )


LogitsSink = CFUNCTYPE(c_int, c_void_p, c_size_t, POINTER(c_float))

_ERROR, _HANDLE, _SIZE = POINTER(ErrorRecord), POINTER(c_void_p), POINTER(c_size_t)
_TOKENS, _REQUEST = POINTER(POINTER(c_int32)), POINTER(Request)
_EMBEDDING = (c_int, c_void_p, POINTER(EmbedRequest), POINTER(c_float), POINTER(EmbedUsage), _ERROR)

# The result's type, then the parameters'.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "free": (None, c_void_p),
    "tokenizer_open": (c_int, c_char_p, POINTER(TokenizerOptions), _HANDLE, _ERROR),
    "tokenizer_close": (None, c_void_p),
    "tokenize": (c_int, c_void_p, c_char_p, c_size_t, c_uint, _TOKENS, _SIZE, _ERROR),
    "token_bytes": (c_void_p, c_void_p, c_int32, _SIZE),
    "chat_render": (c_int, c_void_p, c_char_p, _HANDLE, _SIZE, _ERROR),
    "engine_open": (c_int, c_char_p, POINTER(EngineOptions), _HANDLE, _ERROR),
    "engine_close": (None, c_void_p),
    "engine_describe": (POINTER(EngineInfo), c_void_p),
    "engine_read_stats": (None, c_void_p, POINTER(EngineStats)),
    "embedder_open": (c_int, c_char_p, POINTER(EngineOptions), _HANDLE, _ERROR),
    "embedder_close": (None, c_void_p),
    "embedder_describe": (POINTER(EngineInfo), c_void_p),
    "embedder_prompt_name": (c_char_p, c_void_p, c_size_t),
    "embed": _EMBEDDING,
    "rerank": _EMBEDDING,
    "request_init": (None, c_void_p, _REQUEST, c_size_t),
    "request_tokenize": (c_int, c_void_p, c_void_p, _REQUEST, _TOKENS, _SIZE, _ERROR),
    "session_open": (c_int, c_void_p, c_void_p, _HANDLE, _ERROR),
    "session_close": (None, c_void_p),
    "session_start": (c_int, c_void_p, _REQUEST, _ERROR),
    "session_warning": (c_char_p, c_void_p),
    "session_next": (c_int, c_void_p, c_int, POINTER(POINTER(Event)), _ERROR),
    "session_request_logits": (c_int, c_void_p, _REQUEST, c_int32, LogitsSink, c_void_p, _ERROR),
}
