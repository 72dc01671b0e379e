# Two pretrained models, converted without a GPU: make demo
version: 1
output: ../out/demo

targets:
  ada: {backend: tensorrt-rtx, gpu: sm89}   # built here; run too if there is such a GPU
  cpu: {backend: onnxruntime}

defaults:
  precisions: [fp16, int8]
  calibration: {samples: 64}                # small, so that two cores finish in minutes
  validation: {samples: 64}

models:
  - name: resnet18
    source: hf://timm/resnet18.a1_in1k
    dims:
      batch: {min: 1, opt: 4, max: 8}
    data:
      calibration: {factory: "demo_data.py:photos", args: {split: calibration}}
      validation: {factory: "demo_data.py:photos", args: {split: validation}}

  - name: minilm
    source: hf://sentence-transformers/all-MiniLM-L6-v2
    dims:
      batch: {min: 1, opt: 8, max: 16}
      sequence: {min: 4, opt: 32, max: 64}
    data:
      calibration: {factory: "demo_data.py:sentences", args: {split: calibration}}
      validation: {factory: "demo_data.py:sentences", args: {split: validation}}
