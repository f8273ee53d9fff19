"""Generate text from a GGUF file alone: it holds the tokenizer and the chat template too.

python examples/generate.py MODEL.gguf ["A prompt"]
"""

import sys
from pathlib import Path

from transformers import AutoTokenizer, TextStreamer

import rowfold.nn

path = Path(sys.argv[1])
prompt = sys.argv[2] if len(sys.argv) > 2 else "Why is the sky blue?"

model = rowfold.nn.load_gguf(path)
tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)

if tokenizer.chat_template:
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
else:
    inputs = tokenizer(prompt, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=64, streamer=streamer)
