# A fleet on S3, as the files in infra/ run it. Put your own models in place of these two.
version: 1
output: s3://${FLEET_BUCKET:-ml-fleet}/converted

targets:
  l4:   {backend: tensorrt, gpu: L4, wait: 20m}     # long enough for a node to start from zero
  a10g: {backend: tensorrt, gpu: A10G, wait: 20m, builder: {workspace: 4GiB}}
  cpu:  {backend: onnxruntime}

defaults:
  precisions: [fp16, int8]
  timeout: 30m

models:
  # Each folder under vision/ is a timm or transformers model, and describes itself.
  - name: vision-{match}
    source: s3://${FLEET_BUCKET:-ml-fleet}/checkpoints/vision/*/
    data:
      calibration: s3://${FLEET_BUCKET:-ml-fleet}/data/photos/calibration/
      validation: s3://${FLEET_BUCKET:-ml-fleet}/data/photos/holdout/

  - name: embedder
    source: s3://${FLEET_BUCKET:-ml-fleet}/checkpoints/embedder/
    dims:                                           # two optimization profiles: queries and documents
      - {batch: [1, 1, 8], sequence: [4, 16, 64]}
      - {batch: [8, 32, 64], sequence: [32, 128, 256]}
    data: s3://${FLEET_BUCKET:-ml-fleet}/data/texts.jsonl # some of it is held out for validation

notify:
  webhook: ${FLEET_WEBHOOK:-}                       # unset: no webhook
