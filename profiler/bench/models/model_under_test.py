"""Load the model that is benchmarked, as a function from token tensors to output tensors, and make inputs for it."""

import copy
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from profiler.bench.models.options import BenchOptions, Precision, Task
from profiler.common.errors import ProfilerError, describe, import_extra

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Inputs = dict[str, torch.Tensor]
"""The input tensors by name, in the order in which a TaskModule takes them."""

_MODEL_CLASS_OF_TASK: dict[Task, str] = {
    "classification": "AutoModelForSequenceClassification",
    "embedding": "AutoModel",
    "text-generation": "AutoModelForCausalLM",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
_TASK_OF_ARCHITECTURE_SUFFIX: dict[str, Task] = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text-generation",
}
_EMBEDDING_OUTPUTS = ["sentence_embedding"]
# The other tasks have the one output "logits".
_OUTPUTS_OF_TASK: dict[Task, list[str]] = {
    "embedding": _EMBEDDING_OUTPUTS,
    "question-answering": ["start_logits", "end_logits"],
}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_SAMPLE_TEXT = (
    "The ferry left the harbour an hour late, and nobody on deck seemed to mind. Why does bread rise faster in a warm "
    "kitchen? Paris and Nairobi both had rain on Tuesday. It was a dull film with a wonderful ending. The committee "
    "will publish its report in March, after the last of 240 interviews. Turn left at the bridge and follow the river."
)
# Unless a tokenizer makes this many different tokens of the text, this many random tokens are used in its place.
_MIN_DISTINCT_TOKENS = 11
_RANDOM_TOKEN_COUNT = 997
# An error of transformers is quoted up to this many characters.
_MAX_ERROR_LENGTH = 400


class TaskModule(torch.nn.Module):
    """Wraps a transformers model so that it takes and returns plain tensors, which every engine can handle."""

    def __init__(
        self, model: torch.nn.Module, input_names: list[str], output_names: list[str], model_kwargs: dict[str, bool]
    ) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.output_names = output_names
        self.model_kwargs = model_kwargs

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, third: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Return the task's outputs. `third` is the token type ids or the decoder's input ids, if the model has any."""
        inputs = dict(zip(self.input_names, (input_ids, attention_mask, third), strict=False))
        output = self.model(**inputs, **self.model_kwargs)
        if self.output_names != _EMBEDDING_OUTPUTS:
            return tuple(output[name] for name in self.output_names)
        hidden_states = output[0]
        mask = attention_mask.unsqueeze(-1).to(hidden_states.dtype)
        mean_over_tokens = (hidden_states * mask).sum(1) / mask.sum(1)
        return (torch.nn.functional.normalize(mean_over_tokens, dim=-1),)


@dataclass
class ModelUnderTest:
    """The loaded model, and the tokens from which its inputs are made."""

    module: TaskModule
    """The reference for all engines. It is in fp32, on the CPU."""
    task: Task
    tokens: torch.Tensor
    """Each input sequence is a run of these, from a random offset."""

    def inputs(self, batch_size: int, length: int, seed: int, padded: bool = False) -> Inputs:
        """Return inputs on the CPU. With `padded`, up to half of each sequence is masked out at its end."""
        generator = torch.Generator().manual_seed(seed)
        positions = torch.arange(length)
        offsets = torch.randint(len(self.tokens), (batch_size, 1), generator=generator)
        input_ids = self.tokens[(offsets + positions) % len(self.tokens)]
        if padded:
            shortest = (length + 1) // 2
            unmasked_lengths = torch.randint(shortest, length + 1, (batch_size, 1), generator=generator)
        else:
            unmasked_lengths = torch.full((batch_size, 1), length)
        tensors = {
            "input_ids": input_ids,
            "attention_mask": (positions < unmasked_lengths).long(),
            "token_type_ids": torch.zeros_like(input_ids),
            "decoder_input_ids": input_ids.roll(1, 1),
        }
        return {name: tensors[name] for name in self.module.input_names}

    def converted(self, precision: Precision, device: torch.device) -> TaskModule:
        """Return the module in this precision and on this device. The reference stays as it is."""
        if precision == "fp32" and device.type == "cpu":
            return self.module
        if precision != "int8":
            return copy.deepcopy(self.module).to(device, _DTYPES[precision])
        if device.type != "cpu":
            raise ProfilerError("PyTorch's dynamic int8 runs only on the CPU")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns that quantisation is moving to torchao.
            quantization = torch.ao.quantization
            # Each channel gets its own scale, as in our ONNX export, so that the engines are compared alike.
            qconfigs = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
            return quantization.quantize_dynamic(self.module, qconfigs)


def load_model(options: BenchOptions) -> ModelUnderTest:
    """Load the model that the options name. Raises ProfilerError if that fails, or if they do not fit the model."""
    transformers = import_extra("transformers", "bench")
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        task = options.task or _guess_task(config, options)
        _check_generation_options(options, config, task)
        if options.layers:
            _set_layers(config, options.layers)
        is_seq2seq = config.is_encoder_decoder and task == "text-generation"
        class_name = "AutoModelForSeq2SeqLM" if is_seq2seq else _MODEL_CLASS_OF_TASK[task]
        model = getattr(transformers, class_name).from_pretrained(options.model, config=config, dtype=torch.float32)
    except (OSError, ValueError, RuntimeError) as error:
        reason = describe(error)[:_MAX_ERROR_LENGTH]
        raise ProfilerError(f"Cannot load {options.model!r} ({reason}). Check --model and --task.") from None
    if config.is_encoder_decoder and task == "embedding":
        model = model.get_encoder()
    _check_sequence_length(options, config, is_seq2seq)

    input_names = ["input_ids", "attention_mask"]
    if is_seq2seq:
        input_names.append("decoder_input_ids")
    elif getattr(config, "type_vocab_size", 0) > 1:
        input_names.append("token_type_ids")
    model_kwargs = {"use_cache": False} if task == "text-generation" else {}
    module = TaskModule(model, input_names, _OUTPUTS_OF_TASK.get(task, ["logits"]), model_kwargs)
    module.eval().requires_grad_(False)
    return ModelUnderTest(module, task, _sample_tokens(transformers, options, config.vocab_size))


def _guess_task(config: "PretrainedConfig", options: BenchOptions) -> Task:
    if options.generative_model or options.new_tokens:
        return "text-generation"
    architecture = config.architectures[0] if config.architectures else ""
    for suffix, task in _TASK_OF_ARCHITECTURE_SUFFIX.items():
        if architecture.endswith(suffix):
            return task
    return "embedding"


def _check_generation_options(options: BenchOptions, config: "PretrainedConfig", task: Task) -> None:
    if options.new_tokens and task != "text-generation":
        raise ProfilerError(f"--new-tokens does not apply to the task {task}. Use --task text-generation.")
    family = "t5" if config.is_encoder_decoder else "gpt"
    if task == "text-generation" and options.generative_model not in (None, family):
        raise ProfilerError(
            f"--generative-model {options.generative_model} does not fit {options.model}. Use {family}, or leave "
            "it out."
        )


def _check_sequence_length(options: BenchOptions, config: "PretrainedConfig", is_seq2seq: bool) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    longest = max(length for _, length in options.timed_shapes + options.extreme_shapes)
    if options.new_tokens and not is_seq2seq:
        longest += options.new_tokens
    if limit and longest > limit:
        remark = ", with the new tokens," if options.new_tokens else ""
        raise ProfilerError(
            f"A sequence length of {longest}{remark} is beyond this model's {limit} positions. Use {limit} or less."
        )


def _set_layers(config: "PretrainedConfig", layers: int) -> None:
    """Set the number of layers, in the encoder and in the decoder."""
    config.num_hidden_layers = layers
    for name in ("num_decoder_layers", "decoder_layers"):
        if hasattr(config, name):
            setattr(config, name, layers)
    if getattr(config, "layer_types", None):
        repeated_types = list(config.layer_types) * layers
        config.layer_types = repeated_types[:layers]


def _sample_tokens(transformers: ModuleType, options: BenchOptions, vocabulary_size: int) -> torch.Tensor:
    """Return the tokens of real text where there is a tokenizer, since quantisation behaves differently on noise."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer or options.model)
        token_ids = tokenizer(_SAMPLE_TEXT)["input_ids"]
    except Exception as error:
        if options.tokenizer:
            reason = describe(error)[:_MAX_ERROR_LENGTH]
            raise ProfilerError(
                f"Cannot load the tokenizer {options.tokenizer!r} ({reason}). Check --tokenizer."
            ) from None
        token_ids = []
    fits_vocabulary = all(token_id < vocabulary_size for token_id in token_ids)
    if options.tokenizer and not fits_vocabulary:
        raise ProfilerError(
            f"The tokenizer {options.tokenizer!r} gives tokens beyond the model's {vocabulary_size}. Use the model's "
            "own."
        )
    if fits_vocabulary and len(set(token_ids)) >= _MIN_DISTINCT_TOKENS:
        return torch.tensor(token_ids)
    generator = torch.Generator().manual_seed(options.seed)
    return torch.randint(vocabulary_size, (_RANDOM_TOKEN_COUNT,), generator=generator)
