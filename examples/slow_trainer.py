"""A transformers Trainer job with four slow pieces of Python, all of which a capture at the default level names.

    python examples/slow_trainer.py && profiler analyse profiling

It needs no download. `--no-profiler` runs the same job for another profiler to watch.
"""

import difflib
import json
import random
import sys
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

from profiler.integrations.transformers import ProfilerCallback

STEPS, VOCABULARY, LENGTH = 44, 60_000, 32


def tokenise(text):
    tokens = []
    for word in text.split():
        token = 0
        for letter in word:
            token = (token * 31 + ord(letter)) % VOCABULARY
        tokens.append(token)
    return tokens[:LENGTH]


def collate(samples):
    tokens = [tokenise(sample["text"]) for sample in samples]
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor([sample["label"] for sample in samples])}


def similarity_metric(evaluation):
    predicted = evaluation.predictions.argmax(-1).tolist() * 60
    wanted = evaluation.label_ids.tolist() * 60
    return {"similarity": difflib.SequenceMatcher(None, predicted, wanted, autojunk=False).ratio()}


class WeightLogger(TrainerCallback):
    def on_log(self, args, state, control, model=None, **_):
        weights = model.bert.embeddings.word_embeddings.weight[:600].tolist()
        self.last_line = json.dumps({"step": state.global_step, "weights": weights})


def main():
    draw = random.Random(0)
    torch.manual_seed(0)
    words = ["".join(draw.choices("abcdefgh", k=8)) for _ in range(1000)]
    samples = [{"text": " ".join(draw.choices(words, k=4000)), "label": draw.randrange(2)} for _ in range(8 * STEPS)]
    config = BertConfig(
        vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256
    )
    callbacks = [WeightLogger()]
    if "--no-profiler" not in sys.argv:
        callbacks.append(ProfilerCallback({"static_param": {"start_step": 2, "end_step": STEPS - 2}}))
    with tempfile.TemporaryDirectory() as checkpoints:
        arguments = TrainingArguments(
            checkpoints,
            max_steps=STEPS,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=2,
            save_total_limit=1,
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to=[],
        )
        model = BertForSequenceClassification(config)
        Trainer(
            model, arguments, collate, samples, samples[:8], compute_metrics=similarity_metric, callbacks=callbacks
        ).train()


if __name__ == "__main__":
    main()
