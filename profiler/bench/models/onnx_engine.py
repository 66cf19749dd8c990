"""
ONNX Runtime as an engine. It runs on the provider that was asked for, or fails.

Export to ONNX with a dynamic batch size and sequence length.
"""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from profiler.bench.models.options import BenchOptions
from profiler.bench.models.subject import Inputs, Subject
from profiler.common.errors import ProfilerError, import_extra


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


PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "rocm": "ROCMExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_GPU_PROVIDERS = [name for key, name in PROVIDERS.items() if key != "cpu"]
_TRACED_CALLS = 4


class OnnxRuntime:
    takes_any_shape = True

    def __init__(
        self, files: OnnxFiles, precision: str, provider: str, threads: int, device: Any, options: BenchOptions
    ) -> None:
        self._runtime = import_extra("onnxruntime", "onnx")
        available = self._runtime.get_available_providers()
        if provider not in available:
            raise ProfilerError(
                f"{provider} is not in this build of ONNX Runtime, which has {', '.join(available)}. Install a "
                "build that has it"
            )
        self._is_on_gpu = provider in _GPU_PROVIDERS
        if self._is_on_gpu != (device.type == "cuda"):
            raise ProfilerError(
                f"{provider} does not run on the device {device}. Use --device {'cuda' if self._is_on_gpu else 'cpu'}"
            )
        self._path, self._provider, self._threads, self._options = files.path(precision), provider, threads, options
        self._settings = {"device_id": device.index or 0} if self._is_on_gpu else {}
        if provider == PROVIDERS["cuda"]:
            self._settings["use_tf32"] = 0  # Its default rounds fp32 products to 10 bits, and torch's does not.
        if provider == PROVIDERS["tensorrt"]:
            self._settings["trt_fp16_enable"] = precision == "fp16"
        self._session = self._open()

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        session, arrays = self._session, {name: tensor.numpy() for name, tensor in inputs.items()}
        if not self._options.io_binding:
            return lambda: session.run(None, arrays)
        place = ("cuda" if self._is_on_gpu else "cpu", self._settings.get("device_id", 0))
        binding = session.io_binding()
        values = {name: self._runtime.OrtValue.ortvalue_from_numpy(array, *place) for name, array in arrays.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, *place)

        def call(_kept_alive: object = (arrays, values)) -> Sequence[Any]:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return binding.get_outputs()

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        """Torch's profiler cannot see inside ONNX Runtime, so this is its own trace. `profiler analyse` reads it."""
        folder.mkdir(parents=True, exist_ok=True)
        session = self._open(profile_to=folder / "onnxruntime")
        for _ in range(_TRACED_CALLS):
            session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        return str(Path(session.end_profiling()).absolute())

    def _open(self, profile_to: Path | None = None) -> Any:
        settings = self._runtime.SessionOptions()
        settings.intra_op_num_threads = self._threads
        settings.graph_optimization_level = getattr(
            self._runtime.GraphOptimizationLevel, _LEVELS[self._options.optimization_level]
        )
        if profile_to:
            settings.enable_profiling, settings.profile_file_prefix = True, str(profile_to)
        session = self._runtime.InferenceSession(
            str(self._path), settings, providers=[(self._provider, self._settings)], enable_fallback=False
        )
        session.disable_fallback()
        if session.get_providers()[0] != self._provider:
            raise ProfilerError(
                f"{self._provider} did not start, and ONNX Runtime chose {session.get_providers()[0]}. Check its "
                "libraries"
            )
        return session
