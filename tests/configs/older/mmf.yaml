includes:
- ./defaults.yaml
env:
  save_dir: ${env:MMF_SAVE_DIR, ./save}
optimizer:
  type: adam_w
  enable_state_sharding: true
  params:
    lr: 5e-5
training:
  batch_size: 480
  fp16: true
  find_unused_parameters: true
