"""
Whether an engine's output is still the model's answer.

The model under test, as a function from token tensors to output tensors, and inputs for it.
"""

import copy
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from profiler.bench.models.options import BenchOptions
from profiler.bench.models.results import Row
from profiler.common.errors import ProfilerError, describe, import_extra

Inputs = dict[str, Any]
_MODEL_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "embedding": "AutoModel",
    "text-generation": "AutoModelForCausalLM",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
_TASK_OF_ARCHITECTURE = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text-generation",
}
_OUTPUTS = {"embedding": ["sentence_embedding"], "question-answering": ["start_logits", "end_logits"]}
_TEXT = (
    "The ferry left the harbour an hour late, and nobody on deck seemed to mind. Why does bread rise faster in a warm "
    "kitchen? Paris and Nairobi both had rain on Tuesday. It was a dull film with a wonderful ending. The committee "
    "will publish its report in March, after the last of 240 interviews. Turn left at the bridge and follow the river."
)


class TaskModule(torch.nn.Module):
    """Plain tensors in and out, which every engine can take."""

    def __init__(self, model: Any, input_names: list[str], output_names: list[str], extra: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.input_names, self.output_names, self.extra = model, input_names, output_names, extra

    def forward(self, input_ids: Any, attention_mask: Any, third: Any = None) -> tuple[Any, ...]:
        output = self.model(
            **dict(zip(self.input_names, (input_ids, attention_mask, third), strict=False)), **self.extra
        )
        if self.output_names != ["sentence_embedding"]:
            return tuple(output[name] for name in self.output_names)
        mask = attention_mask.unsqueeze(-1).to(output[0].dtype)
        return (torch.nn.functional.normalize((output[0] * mask).sum(1) / mask.sum(1), dim=-1),)


@dataclass
class Subject:
    module: TaskModule
    """In fp32, on the CPU."""
    task: str
    tokens: Any
    """Inputs are runs of these."""

    def inputs(self, batch: int, length: int, seed: int, padded: bool = False) -> Inputs:
        generator = torch.Generator().manual_seed(seed)
        offsets = torch.randint(len(self.tokens), (batch, 1), generator=generator)
        ids = self.tokens[(offsets + torch.arange(length)) % len(self.tokens)]
        kept = (
            torch.randint((length + 1) // 2, length + 1, (batch, 1), generator=generator)
            if padded
            else torch.full((batch, 1), length)
        )
        mask = (torch.arange(length) < kept).long()
        third = {"token_type_ids": torch.zeros_like(ids), "decoder_input_ids": ids.roll(1, 1)}
        return {name: {"input_ids": ids, "attention_mask": mask, **third}[name] for name in self.module.input_names}

    def converted(self, precision: str, device: Any) -> Any:
        if precision == "fp32" and device.type == "cpu":
            return self.module
        if precision != "int8":
            return copy.deepcopy(self.module).to(
                device, {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
            )
        if device.type != "cpu":
            raise ProfilerError("PyTorch's dynamic int8 runs only on the CPU")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of its move to torchao.
            quantization = torch.ao.quantization
            # A scale for each channel, as in our ONNX export, so that the engines are compared alike.
            return quantization.quantize_dynamic(
                self.module, {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
            )


def load_subject(options: BenchOptions) -> Subject:
    transformers = import_extra("transformers", "bench")
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        task = options.task or _guess_task(config, options)
        _check_family(options, config, task)
        if options.layers:
            _set_layers(config, options.layers)
        is_seq2seq = config.is_encoder_decoder and task == "text-generation"
        loader = getattr(transformers, "AutoModelForSeq2SeqLM" if is_seq2seq else _MODEL_CLASSES[task])
        model = loader.from_pretrained(options.model, config=config, dtype=torch.float32)
    except (OSError, ValueError, RuntimeError) as error:
        raise ProfilerError(
            f"Cannot load {options.model!r} ({describe(error)[:400]}). Check --model and --task."
        ) from None
    if config.is_encoder_decoder and task == "embedding":
        model = model.get_encoder()
    limit = getattr(config, "max_position_embeddings", None)
    longest = max(length for _, length in options.timed_shapes + options.extreme_shapes)
    longest += (options.new_tokens or 0) * (not is_seq2seq)
    if limit and longest > limit:
        raise ProfilerError(
            f"A sequence length of {longest}{', with the new tokens,' * bool(options.new_tokens)} is beyond "
            f"this model's {limit} positions. Use {limit} or less."
        )
    third = ["decoder_input_ids"] if is_seq2seq else ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
    extra = {"use_cache": False} if task == "text-generation" else {}
    module = TaskModule(model, ["input_ids", "attention_mask", *third], _OUTPUTS.get(task, ["logits"]), extra)
    return Subject(module.eval().requires_grad_(False), task, _tokens(transformers, options, config.vocab_size))


def _guess_task(config: Any, options: BenchOptions) -> str:
    if options.generative_model or options.new_tokens:
        return "text-generation"
    architecture = (config.architectures or [""])[0]
    return next((task for ending, task in _TASK_OF_ARCHITECTURE.items() if architecture.endswith(ending)), "embedding")


def _check_family(options: BenchOptions, config: Any, task: str) -> None:
    if options.new_tokens and task != "text-generation":
        raise ProfilerError(f"--new-tokens does not apply to the task {task}. Use --task text-generation.")
    family = "t5" if config.is_encoder_decoder else "gpt"
    if task == "text-generation" and options.generative_model not in (None, family):
        raise ProfilerError(
            f"--generative-model {options.generative_model} does not fit {options.model}. Use {family}, or leave "
            "it out."
        )


def _set_layers(config: Any, layers: int) -> None:
    config.num_hidden_layers = layers
    for name in ("num_decoder_layers", "decoder_layers"):
        if hasattr(config, name):
            setattr(config, name, layers)
    if getattr(config, "layer_types", None):
        config.layer_types = (list(config.layer_types) * layers)[:layers]


def _tokens(transformers: Any, options: BenchOptions, vocabulary: int) -> Any:
    """Real text where there is a tokenizer, since quantisation behaves differently on noise."""
    try:
        ids = transformers.AutoTokenizer.from_pretrained(options.tokenizer or options.model)(_TEXT)["input_ids"]
    except Exception as error:
        if options.tokenizer:
            raise ProfilerError(
                f"Cannot load the tokenizer {options.tokenizer!r} ({describe(error)[:400]}). Check --tokenizer."
            ) from None
        ids = []
    if ids and max(ids) >= vocabulary and options.tokenizer:
        raise ProfilerError(
            f"The tokenizer {options.tokenizer!r} gives tokens beyond the model's {vocabulary}. Use the model's own."
        )
    if len(set(ids)) > 10 and max(ids) < vocabulary:
        return torch.tensor(ids)
    return torch.randint(vocabulary, (997,), generator=torch.Generator().manual_seed(options.seed))


# Without --atol: the tolerance as a share of the largest value that PyTorch gives. Rounding to int8 moves single values
# so far that no such bound could tell it from damage, so it is judged by direction and by answer alone.
RELATIVE_TOLERANCE = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}
MIN_COSINE, MIN_AGREEMENT = 0.9, 0.8
# An answer counts only if PyTorch gives it twice the probability of the next, or that lead is a quarter of the spread.
_CLEAR_LEAD, _CLEAR_SHARE = 0.69, 0.25


class OutputCheck:
    """Takes the outputs for several inputs, writes its figures into the row, and raises ProfilerError if they fail."""

    def __init__(self, row: Row, atol: float | None) -> None:
        self._row, self._atol = row, atol
        self._products = torch.zeros(3, dtype=torch.float64)
        self._clear = self._agreed = 0

    def add(self, found: list[Any], expected: list[Any], described: str) -> None:
        row = self._row
        if [output.shape for output in found] != [output.shape for output in expected]:
            raise ProfilerError(
                f"Wrong output: its shape is {tuple(found[0].shape)}, and PyTorch's is {tuple(expected[0].shape)}"
            )
        pairs = list(zip(found, expected, strict=True))
        difference = max(float((ours - theirs).abs().nan_to_num(torch.inf).max()) for ours, theirs in pairs)
        atol = self._atol
        if atol is None and row.precision in RELATIVE_TOLERANCE:
            atol = RELATIVE_TOLERANCE[row.precision] * max(float(output.abs().max()) for output in expected)
        is_beyond = atol is not None and not difference <= atol
        if row.max_difference is None or difference > row.max_difference or is_beyond:
            row.max_difference, row.atol = difference, atol
        if is_beyond:
            raise ProfilerError(
                f"Wrong output: on {described} it differs from PyTorch's fp32 by {difference:.3g}, beyond {atol:.3g}. "
                "If that is acceptable, raise --atol"
            )
        for ours, theirs in pairs:
            self._compare(ours.flatten(0, -2).double(), theirs.flatten(0, -2).double())

    def finish(self) -> None:
        row, (together, ours, theirs) = self._row, self._products.tolist()
        row.cosine_similarity = (
            round(together / (ours * theirs) ** 0.5, 6) if ours * theirs > 0 else float(ours == theirs)
        )
        row.top_agreement = round(self._agreed / self._clear, 6) if self._clear else None
        if self._atol is not None:
            return
        remedy = "If that is acceptable, give --atol, which then is the only check"
        if not row.cosine_similarity >= MIN_COSINE:
            raise ProfilerError(
                f"Wrong output: its cosine similarity to PyTorch's fp32 is {row.cosine_similarity:.3f}, below "
                f"{MIN_COSINE}. {remedy}"
            )
        if row.top_agreement is not None and row.top_agreement < MIN_AGREEMENT:
            raise ProfilerError(
                f"Wrong output: it gives PyTorch's top answer in {self._agreed} of {self._clear} clear cases, below "
                f"{MIN_AGREEMENT:.0%}. {remedy}"
            )

    def _compare(self, ours: Any, theirs: Any) -> None:
        """Each line is one embedding, or the scores of one answer's choices."""
        if self._row.task != "embedding" and theirs.shape[1] > 1:
            # Adding a number to all scores changes no answer, and would make any two look alike.
            ours, theirs = ours - ours.mean(1, keepdim=True), theirs - theirs.mean(1, keepdim=True)
            first, second = theirs.topk(2).values.T
            is_clear = first - second >= min(_CLEAR_LEAD, _CLEAR_SHARE * float(theirs.max() - theirs.min()))
            self._clear += int(is_clear.sum())
            self._agreed += int((is_clear & (ours.argmax(1) == theirs.argmax(1))).sum())
        self._products += torch.stack([(ours * theirs).sum(), ours.square().sum(), theirs.square().sum()])
