"""What ONNX Runtime's own tools make of a model, used as their documentation advises."""

import logging
from pathlib import Path

from benchmarks.int8_tools import Reader
from pipeline.core.batches import Arrays


def quantize(fp32: Path, samples: Path, out: Path, is_convolutional: bool) -> None:
    """Static with uint8 activations for a convolutional network, and dynamic for a transformer."""
    from onnx import TensorProto
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    logging.disable(logging.WARNING)
    source, target = fp32 / "model.onnx", out / "model.onnx"
    if is_convolutional:
        quantize_static(source, target, Reader(samples), per_channel=True, activation_type=QuantType.QUInt8)
    else:
        # Its ConvInteger would be slower than float, and it cannot infer the types of its own operators.
        types, options = ["MatMul", "Gemm", "Gather"], {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(source, target, types, per_channel=True, extra_options=options)


def optimize(source: str, example: Arrays, out: Path) -> dict[str, int]:
    """Its patterns are written for the TorchScript exporter's graphs. Returns what it fused."""
    import torch
    import transformers
    from onnxruntime.transformers.optimizer import optimize_model

    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        source, attn_implementation="eager"
    )

    class ByPosition(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    file, axes = out / "model.onnx", {name: {0: "batch"} for name in example}
    inputs = tuple(torch.tensor(array[:2]) for array in example.values())
    torch.onnx.export(
        ByPosition().eval(), inputs, file, input_names=list(example), dynamic_axes=axes, dynamo=False
    )
    kind = "vit" if config.model_type == "vit" else "bert"
    optimized = optimize_model(str(file), kind, config.num_attention_heads, config.hidden_size)
    optimized.save_model_to_file(str(file))
    return {name: count for name, count in optimized.get_fused_operator_statistics().items() if count}
