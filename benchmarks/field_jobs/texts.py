"""Made-up texts, and small models for them, so that no workload downloads anything."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, LlamaConfig, PreTrainedTokenizerFast

WORDS = [f"w{number}" for number in range(4000)]
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[EOS]"}
_SIZES = {
    "vocab_size": len(WORDS) + len(SPECIAL),
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}


def sentences(count):
    return [" ".join(random.choices(WORDS, k=random.randint(8, 64))) for _ in range(count)]


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=512, **SPECIAL)


def encoder_config():
    return BertConfig(**_SIZES)


def decoder_config():
    return LlamaConfig(**_SIZES, bos_token_id=2, eos_token_id=2)
