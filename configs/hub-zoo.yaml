# Thirteen hub models, each from a name, a source and data.
# It downloads about 3.5 GB. Try one with: convert-fleet run configs/hub-zoo.yaml --only vit
version: 1
output: ../out/hub-zoo

targets:
  ada: {backend: tensorrt-rtx, gpu: sm89}

defaults:
  precisions: [fp32, fp16]
  # Small, so that two cores can check them all. Without these, each model brings dims of its own.
  validation: {samples: 8}
  dims:
    batch: {min: 1, opt: 1, max: 2}
    sequence: {min: 4, opt: 32, max: 64}
    samples: {min: 8000, opt: 32000, max: 48000}

models:
  - name: timm-resnet50
    source: hf://timm/resnet50.a1_in1k
    data: &photos {validation: {factory: "hub_data.py:some_photos"}}
  - name: resnet50
    source: hf://microsoft/resnet-50
    data: *photos
  - name: vit
    source: hf://google/vit-base-patch16-224
    data: *photos
  - name: dinov2
    source: hf://facebook/dinov2-small
    data: *photos
  - name: detr
    source: hf://facebook/detr-resnet-50
    data: *photos
    dims: {height: {min: 320, opt: 480, max: 640}, width: {min: 320, opt: 640, max: 640}}

  - name: mpnet
    source: hf://sentence-transformers/all-mpnet-base-v2
    data: &sentences {validation: {factory: "demo_data.py:sentences", args: {split: validation}}}
  - name: reranker
    source: hf://cross-encoder/ms-marco-MiniLM-L6-v2
    data: &pairs {validation: {factory: "hub_data.py:pairs"}}
  - name: ner
    source: hf://dslim/bert-base-NER
    data: *sentences
  - name: squad
    source: hf://distilbert/distilbert-base-cased-distilled-squad
    data: *pairs
  - name: distilgpt2
    source: hf://distilbert/distilgpt2
    data: *sentences
  - name: t5-encoder
    source: hf://google-t5/t5-small
    submodule: encoder
    data: *sentences

  - name: whisper-encoder
    source: hf://openai/whisper-tiny
    submodule: encoder
    data: &sound {validation: {factory: "hub_data.py:vowels"}}
  - name: wav2vec2
    source: hf://facebook/wav2vec2-base-960h
    data: *sound
