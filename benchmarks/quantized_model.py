"""ResNet-18 with real weights, quantized by torch.ao and then converted by `convert-fleet run`.

It is saved as a state dict and as TorchScript, and validated on photographs that it was not calibrated on.
"""

import argparse
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

NAME = "resnet18.a1_in1k"
EXAMPLE = (torch.zeros(1, 3, 224, 224),)
ZOO = """\
output: output
targets:
  ada: {{backend: tensorrt-rtx, gpu: sm89}}
  cpu: {{backend: onnxruntime}}
defaults:
  precisions: [int8]
  inputs: {{x: {{shape: [batch, 3, 224, 224]}}}}
  dims: {{batch: {{min: 1, opt: 8, max: 8}}}}
  data: {{validation: validation.npz}}
  logits: [output]
models:
  - {{name: state-dict, source: state.pt, architecture: {{factory: "{file}:quantized_resnet"}}}}
  - {{name: torchscript, source: script.pt}}
"""


def quantized_resnet(calibration: torch.Tensor | None = None) -> torch.nn.Module:
    """Without calibration data, only the architecture that the checkpoint is loaded into."""
    with warnings.catch_warnings(action="ignore"):
        module = timm.create_model(NAME, pretrained=calibration is not None).eval()
        module = prepare_fx(module, get_default_qconfig_mapping("x86"), EXAMPLE)
        if calibration is not None:
            with torch.no_grad():
                module(calibration)
        return convert_fx(module)


def write_sources(folder: Path, samples: int) -> Path:
    from configs.demo_data import photos

    transform = timm.data.create_transform(224)

    def images(split: str, count: int) -> torch.Tensor:
        crops = islice(photos(split), count)
        return torch.stack([transform(Image.fromarray(crop).convert("RGB")) for crop in crops])

    folder.mkdir(parents=True, exist_ok=True)
    module = quantized_resnet(images("calibration", 32))
    torch.save(module.state_dict(), folder / "state.pt")
    torch.jit.trace(module, EXAMPLE).save(folder / "script.pt")
    np.savez(folder / "validation.npz", x=images("validation", samples).numpy())
    (folder / "zoo.yaml").write_text(ZOO.format(file=Path(__file__).resolve()))
    return folder / "zoo.yaml"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/bench-quantized"))
    parser.add_argument("--samples", type=int, default=256, help="to validate on")
    options = parser.parse_args()
    zoo = write_sources(options.work, options.samples)
    return subprocess.run(
        [Path(sys.executable).with_name("convert-fleet"), "run", zoo], check=False
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
