"""Profile an inference loop, in which each request is a step.

python examples/infer_gpt2.py configs/static.yaml
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from profiler import Profiler

MODEL = "distilbert/distilgpt2"

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()

with Profiler(sys.argv[1] if len(sys.argv) > 1 else None) as prof:
    for prompt in ["The step was slow because", "Rank one was late", "A good profiler"] * 5:
        with prof.span("tokenize"):
            inputs = tokenizer(prompt, return_tensors="pt")
        with prof.span("generate"):
            output = model.generate(**inputs, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
        print(tokenizer.decode(output[0]))
        prof.step()
