"""A small Llama continues prompts with transformers' generate()."""

import reporting
import texts
from transformers import LlamaForCausalLM

tokenizer = texts.make_tokenizer()
model = LlamaForCausalLM(texts.decoder_config()).eval()
prompts = texts.sentences(100)
answers = []
with reporting.loop(lambda: len(answers) / len(prompts)):
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=48)
        answers.append(tokens[0, inputs.input_ids.shape[1] :])
reporting.report(answers, tokens=sum(map(len, answers)), prompts=len(prompts))
