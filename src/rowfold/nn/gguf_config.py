"""Turns the metadata of a GGUF file into the arguments of a transformers configuration.

A key that starts with the architecture's name says what the model computes, so one that nothing
here reads is refused. Defaults are llama.cpp's. Arguments are spelled as in the published
`config.json` files of these models, which every version of transformers must read.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from rowfold.quantized.gguf_file import GGUFFile
from rowfold.quantized.gguf_header import GGUFError

MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
}
# Files list only some of the tokens that end a turn, so llama.cpp also knows them by their text.
_ENDINGS = frozenset((
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<EOT>",
))  # fmt: skip
_ORDINARY_TOKEN = 1  # in tokenizer.ggml.token_type
_GEMMA_27B_LAYERS = 62
_REQUIRED: Any = object()


class Description(NamedTuple):
    architecture: str
    config: dict[str, Any]


class _Settings:
    """The keys of one architecture, with a record of those not yet read."""

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        self.unread = {key for key in file.metadata if key.startswith(self.prefix)}

    def refusal(self, key: str, expected: str) -> GGUFError:
        value = self.file.metadata[self.prefix + key]
        cause = f"its setting {self.prefix}{key} is {value!r}, expected {expected}"
        return GGUFError(self.file.paths[0], cause)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(self.prefix + key)
        value = self.file.metadata.get(self.prefix + key, default)
        if value is _REQUIRED:
            raise GGUFError(self.file.paths[0], f"it lacks the setting {self.prefix}{key}")
        return value

    def count(self, key: str, default: Any = _REQUIRED, least: int = 1) -> int:
        value = self.get(key, default)
        if value is not default and (type(value) is not int or value < least):
            raise self.refusal(key, f"one integer of at least {least}")
        return value

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        """Zero stands for the default, as in llama.cpp."""
        value = self.get(key, default)
        if value is default or (value == 0 and default is not _REQUIRED):
            return default
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(key, "a positive number")
        return float(str(np.float32(value)))  # 1e-05 again, from 9.999999747378752e-06

    def one_of(self, key: str, *handled: Any) -> Any:
        """The first is the default."""
        value = self.get(key, handled[0])
        if value not in handled:
            raise self.refusal(key, " or ".join(map(repr, handled)))
        return value


def describe(file: GGUFFile) -> Description:
    path, architecture = file.paths[0], file.metadata.get("general.architecture")
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise GGUFError(path, f"its general.type is {kind!r}, expected 'model'")
    if not isinstance(architecture, str) or architecture not in MODEL_CLASSES:
        known = ", ".join(MODEL_CLASSES)
        raise GGUFError(path, f"its architecture is {architecture!r}, expected one of {known}")
    settings = _Settings(file, architecture)
    config = _sizes(settings) | {"tie_word_embeddings": "output.weight" not in file}
    config |= _rotary(settings, config) | _token_ids(file, config["vocab_size"])
    if architecture == "gemma3":
        config |= _gemma(settings, config)
    elif 0 < settings.count("attention.sliding_window", 0, 0) < config["max_position_embeddings"]:
        raise settings.refusal("attention.sliding_window", "the whole context")
    settings.one_of("attention.causal", True)
    settings.one_of("tensor_data_layout", "Meta AI original pth")
    for key in ("expert_count", "expert_used_count", "pooling_type"):
        settings.one_of(key, 0)
    if settings.unread:
        names = ", ".join(sorted(settings.unread))
        raise GGUFError(path, f"it has settings that load_gguf does not handle: {names}")
    return Description(architecture, config)


def _sizes(settings: _Settings) -> dict[str, Any]:
    file, layers = settings.file, settings.count("block_count")
    if layers > len(file):
        raise settings.refusal("block_count", f"fewer blocks than its {len(file)} tensors")
    if "token_embd.weight" not in file or len(file.info("token_embd.weight").shape) != 2:
        raise GGUFError(file.paths[0], "it lacks the matrix 'token_embd.weight'")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    key_heads = settings.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise settings.refusal("attention.head_count_kv", f"a divisor of its {heads} heads")
    head_dim = settings.count("attention.key_length", width // heads)
    settings.one_of("attention.value_length", head_dim)
    return {
        "vocab_size": settings.one_of("vocab_size", file.info("token_embd.weight").shape[0]),
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
    }


def _rotary(settings: _Settings, sizes: dict[str, Any]) -> dict[str, Any]:
    settings.one_of("rope.dimension_count", sizes["head_dim"])
    settings.one_of("rope.scaling.attn_factor", 1.0)
    settings.get("rope.scaling.finetuned", None)  # says how it was trained, and changes nothing
    kind = settings.one_of("rope.scaling.type", "linear", "yarn", "none")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    context = sizes["max_position_embeddings"]
    trained = settings.count("rope.scaling.original_context_length", context)
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        settings.one_of("rope.scaling.yarn_ext_factor", 1.0)
        # The converter writes two different quantities to this key, and llama.cpp reads neither.
        settings.one_of("rope.scaling.yarn_attn_factor", 1.0)
        scaling |= {
            "original_max_position_embeddings": trained,
            "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": settings.one_of("rope.scaling.yarn_truncate", True, False),
        }
    config: dict[str, Any] = {"rope_theta": settings.number("rope.freq_base", 10000.0)}
    return config if kind == "none" or factor == 1 else config | {"rope_scaling": scaling}


def _gemma(settings: _Settings, sizes: dict[str, Any]) -> dict[str, Any]:
    layers = sizes["num_hidden_layers"]
    window = settings.count("attention.sliding_window", 0, 0)
    slides = settings.get("attention.sliding_window_pattern", 6)
    if type(slides) is int:  # every so many layers, one sees the whole context
        slides = [slides == 0 or (n + 1) % slides != 0 for n in range(layers)]
    if not isinstance(slides, list) or len(slides) != layers:
        raise settings.refusal("attention.sliding_window_pattern", f"a period or {layers} flags")
    # Files do not hold the scale of the queries. Only the 27B model's is not its head size.
    is_27b = layers == _GEMMA_27B_LAYERS
    return {
        "sliding_window": window or sizes["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": settings.number("final_logit_softcapping", None),
        "query_pre_attn_scalar": (
            sizes["hidden_size"] // sizes["num_attention_heads"] if is_27b else sizes["head_dim"]
        ),
    }


def _token_ids(file: GGUFFile, vocabulary: int) -> dict[str, Any]:
    def stated(role: str) -> int | None:
        """Some writers mark a role that no token has by an id out of range."""
        token = file.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if type(token) is int and 0 <= token < vocabulary else None

    tokens = file.metadata.get("tokenizer.ggml.tokens", [])[:vocabulary]
    kinds = file.metadata.get("tokenizer.ggml.token_type", [])
    by_text = [n for n, text in enumerate(tokens) if text in _ENDINGS]
    special = [n for n in by_text if kinds[n : n + 1] != [_ORDINARY_TOKEN]]
    found = dict.fromkeys([stated("eos"), stated("eot"), stated("eom"), *special])
    ends = [token for token in found if token is not None]
    return {
        "bos_token_id": stated("bos"),
        "pad_token_id": stated("padding"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
