"""Prints `distilgpt2.json`. Run it where `transformers` and `torch` are installed."""

import json

import transformers

NAME, TEXT = (
    "distilbert/distilgpt2",
    "Frozen attention is random, yet the cat still chases the mouse.",
)

tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
logits = transformers.AutoModelForCausalLM.from_pretrained(NAME)(tokens).logits[0]
columns = list(range(0, logits.shape[1], 5000))
golden = {"transformers": transformers.__version__, "text": TEXT, "tokens": tokens[0].tolist()}
rounded = logits[:, columns].double().round(decimals=5).tolist()
print(json.dumps(golden | {"columns": columns, "logits": rounded}))
