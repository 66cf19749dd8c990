"""Export to ONNX with a dynamic batch size and sequence length."""

import contextlib
import logging
import sys
import warnings
from pathlib import Path

import torch

from profiler.bench.models.subject import Subject
from profiler.errors import ProfilerError, import_extra


class OnnxFiles:
    """Each precision is exported once, when it is first needed."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject = subject
        self._folder = folder
        self._done: dict[str, Path] = {}

    def path(self, precision: str) -> Path:
        if precision == "bf16":
            raise ProfilerError(
                "ONNX Runtime is not benchmarked in bf16, which its Python interface cannot return. Use fp16"
            )
        if precision not in self._done:
            path = self._folder / f"model-{precision}.onnx"
            self._folder.mkdir(parents=True, exist_ok=True)
            with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
                warnings.simplefilter("ignore")
                self._quantise(path) if precision == "int8" else self._export(precision, path)
            self._done[precision] = path
        return self._done[precision]

    def _export(self, precision: str, path: Path) -> None:
        for module in ("onnx", "onnxscript"):
            import_extra(module, "onnx")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        # Sizes of 1, or equal sizes, would be frozen into the graph.
        example = self._subject.inputs(3, 7, seed=0, padded=True)
        torch.onnx.export(
            self._subject.converted(precision, torch.device("cpu")),
            tuple(example.values()),
            str(path),
            input_names=list(example),
            output_names=self._subject.module.output_names,
            dynamic_shapes=[{0: "batch", 1: "sequence"}] * len(example),
            dynamo=True,
            verbose=False,
        )

    def _quantise(self, path: Path) -> None:
        quantization = import_extra("onnxruntime.quantization", "onnx")
        model = import_extra("onnx", "onnx").load(str(self.path("fp32")))
        # The quantiser transposes weights, which then contradict the shapes that the exporter noted.
        del model.graph.value_info[:]
        # Without reduce_range, processors that lack VNNI overflow.
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
