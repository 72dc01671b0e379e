# Checkpoints that hold only weights, and so need their architecture, inputs and preprocessing spelt out.
version: 1
output: ../out/state-dicts

targets:
  ada: {backend: tensorrt-rtx, gpu: sm89}
  cpu: {backend: onnxruntime}

x-imagenet: &imagenet
  inputs:
    x: {dtype: float32, shape: [batch, 3, 224, 224]}
  preprocess: {image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  dims:
    batch: {min: 1, opt: 8, max: 32}
  data: {calibration: ~/data/photos/calibration, validation: ~/data/photos/holdout}

models:
  - <<: *imagenet
    name: defects-{match}
    source: ~/checkpoints/defects/*.pt
    architecture: {factory: "torchvision.models:resnet50", args: {num_classes: 12}}
    precisions: [fp16, int8]
    keep_float: [conv1, fc]
    tolerance:
      int8: {min_top1_agreement: 0.98}

  - <<: *imagenet
    name: thumbnails
    source: ~/checkpoints/thumbnails/last.ckpt
    key: ema                                  # the checkpoint holds more than one state dict
    architecture: "torchvision.models:mobilenet_v3_small"
    precisions: fp16
