"""ONNX Runtime, with its telemetry off."""

import os
import threading
from contextlib import nullcontext
from types import ModuleType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import BloodfilmError

onnxruntime.disable_telemetry_events()


def resolve_providers(name: str) -> list[str]:
    """Return the execution providers for a short `name` such as `cuda`. An unavailable one raises an error."""
    # The Azure provider calls remote endpoints.
    local = [provider for provider in onnxruntime.get_available_providers() if not provider.startswith("Azure")]
    providers_by_name = {provider.removesuffix("ExecutionProvider").lower(): provider for provider in local}
    if name.lower() not in providers_by_name:
        raise BloodfilmError(f"this ONNX Runtime has no provider {name!r}; it has {', '.join(providers_by_name)}")
    return list(dict.fromkeys([providers_by_name[name.lower()], "CPUExecutionProvider"]))


class OnnxGraph:
    """One ONNX session. It takes one image per call, so that no output depends on the rest of a batch."""

    def __init__(self, graph: bytes, provider: str = "cpu") -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # images run side by side
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # patterns are kept per input size, and images come in all sizes
        requested_providers = resolve_providers(provider)
        try:
            self.session = onnxruntime.InferenceSession(graph, options, providers=requested_providers)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise BloodfilmError(f"the model's graph cannot be loaded: {error}") from error
        if self.session.get_providers()[0] != requested_providers[0]:
            raise BloodfilmError(f"the provider {provider!r} is installed but did not start; check its drivers")
        self.session.disable_fallback()
        # DirectML, for one, takes a single call at a time.
        self._lock = nullcontext() if len(requested_providers) == 1 else threading.Lock()
        self.outputs = [output.name for output in self.session.get_outputs()]
        # The shapes of further inputs, which have defaults.
        self.options = {option.name: tuple(option.shape) for option in self.session.get_overridable_initializers()}

    def __call__(self, pixels: UInt8Array, **options: np.ndarray) -> dict[str, np.ndarray]:
        """Return the outputs by name for one (H, W, 3) uint8 image."""
        with self._lock:
            batches = self.session.run(self.outputs, {"pixels": pixels[None], **options})
        return {name: np.asarray(batch)[0] for name, batch in zip(self.outputs, batches, strict=True)}


def import_quantization() -> ModuleType:
    """Import ONNX Runtime's quantisation tools, which need the train extra."""
    from onnxruntime import quantization as tools

    return tools
