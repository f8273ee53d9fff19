"""The originals of the files in `data/models`. As a script, it converts them anew:

python tests/tiny_models.py LLAMA_CPP_SOURCE
"""

import json
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parent / "data" / "models"
SIZES = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3, "rope_theta": 500.0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
LINEAR = {"rope_type": "linear", "factor": 4.0}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each file's name ends in the type that it was converted to.
MODELS = {
    "llama-q8_0": ("Llama", {
        "num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True,
        "rope_scaling": {"rope_type": "llama3", **BANDS, **SCALED},
    }),
    "llama-f16": ("Llama", {"tie_word_embeddings": True, "head_dim": 8, "rope_scaling": LINEAR}),
    "qwen2-q8_0": ("Qwen2", {
        "rope_scaling": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.25, **SCALED},
    }),
    "qwen3-bf16": ("Qwen3", {"tie_word_embeddings": True, "head_dim": 32}),
    "gemma3-q8_0": ("Gemma3", {
        "num_hidden_layers": 7, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5,
        "rope_local_base_freq": 50.0, "rope_scaling": LINEAR, "final_logit_softcapping": 3.0,
    }),
}  # fmt: skip


def original(name):
    """Its weights are multiples of 1/512 with 127/512 in each block, which all these types hold."""
    family, settings = MODELS[name]
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**json.loads(json.dumps(SIZES | settings))))
    for key, parameter in model.named_parameters():
        codes = np.random.RandomState(zlib.crc32(key.encode())).randint(-127, 128, parameter.shape)
        codes[..., ::32] = np.where(codes[..., ::32] < 0, -127, 127)
        offset = "norm" in key and family != "Gemma3"
        parameter.data.copy_(torch.from_numpy(codes / 512 + offset))
    return model.eval()


def convert(name, llama_cpp):
    import sentencepiece

    with tempfile.TemporaryDirectory() as folder:
        original(name).save_pretrained(folder)
        sentencepiece.SentencePieceTrainer.train(
            input=Path(__file__).parent.parent / "LICENSE",
            model_prefix=f"{folder}/tokenizer",
            model_type="bpe",
            vocab_size=SIZES["vocab_size"],
            byte_fallback=True,
            control_symbols=["<end_of_turn>"],
            minloglevel=2,
        )
        script, output = llama_cpp / "convert_hf_to_gguf.py", FOLDER / f"{name}.gguf"
        options = ["--outtype", name.split("-")[1], "--outfile", output, "--model-name", name]
        subprocess.run([sys.executable, script, folder, *options], check=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        convert(name, Path(sys.argv[1]))
