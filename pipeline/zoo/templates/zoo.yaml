# A starter zoo: convert-fleet run zoo.yaml
# `convert-fleet check zoo.yaml` shows every key with its default.
version: 1
output: out                    # or s3://bucket/prefix; relative paths start at this file

targets:
  cpu: {backend: onnxruntime}
  # ada: {backend: tensorrt-rtx, gpu: sm89}   # needs convert-fleet[rtx]; builds without a GPU
  # l4:  {backend: tensorrt, gpu: L4}         # needs convert-fleet[tensorrt] and that GPU

models:
  - name: ranker
    source: ranker.safetensors   # random weights: put your own checkpoint here
    architecture: {factory: "nets.py:Ranker", args: {features: 32, width: 64, scores: 16}}
    inputs:
      features: {dtype: float32, shape: [batch, 32]}
    dims:
      batch: {min: 1, opt: 16, max: 64}
    data: {calibration: calibration.npz, validation: validation.npz}   # an array per input
    precisions: [fp32, int8]

  # timm and transformers models describe themselves. They need convert-fleet[hub].
  # - name: resnet18
  #   source: hf://timm/resnet18.a1_in1k
  #   data: {calibration: photos/}
  #   precisions: [fp16, int8]
