"""TRL's SFTTrainer tunes a small Llama."""

import reporting
import texts
from datasets import Dataset
from transformers import LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

data = Dataset.from_dict({"text": texts.sentences(256)})
model = LlamaForCausalLM(texts.decoder_config())
# Its default of bfloat16 is refused on a CPU unless the CPU is asked for.
arguments = SFTConfig("output", use_cpu=True)
trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=texts.make_tokenizer())
with reporting.loop(lambda: trainer.state.global_step / 96):
    trainer.train()
reporting.report(model.parameters(), updates=trainer.state.global_step)
