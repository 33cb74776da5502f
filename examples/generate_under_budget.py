"""Generate text with a model that may take only a quarter of its size in memory.

python generate_under_budget.py [a model's folder, or its name on the hub]
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorduct.transformers

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"

with torch.device("meta"):
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
size = sum(each.nbytes for each in blank.parameters())

model = tensorduct.transformers.from_pretrained(
    AutoModelForCausalLM, name, device_map=device, budget=size // 4
)
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
print(f"{size / 1e6:.0f} MB of weights in a budget of {size / 4e6:.0f} MB:")
print(tokenizer.decode(tokens[0]))
