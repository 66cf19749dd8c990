"""transformers' Trainer tunes a BERT classifier with LoRA."""

import random

import reporting
import texts
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import BertForSequenceClassification, Trainer, TrainingArguments

tokenizer = texts.make_tokenizer()
data = Dataset.from_dict({"text": texts.sentences(560), "label": random.choices([0, 1], k=560)})
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
model = get_peft_model(BertForSequenceClassification(texts.encoder_config()), LoraConfig(task_type="SEQ_CLS"))
arguments = TrainingArguments("output")
trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
with reporting.loop(lambda: trainer.state.global_step / 210):
    trainer.train()
reporting.report(model.parameters(), updates=trainer.state.global_step)
