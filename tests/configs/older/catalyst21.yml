args:
  logdir: ./logs
runner:
  _target_: SupervisedConfigRunner
model:
  _target_: SimpleNet
engine:
  _target_: SharedDataParallelFairScaleAMPEngine
  address: localhost
  port: 12345
  world_size: 8
  sync_bn: true
  process_group_kwargs:
    backend: nccl
  ddp_kwargs:
    reduce_buffer_size: 8388608
    reduce_fp16: true
    auto_refresh_trainable: false
  scaler_kwargs:
    init_scale: 1024
    growth_interval: 100
stages:
  train:
    num_epochs: 3
    optimizer:
      _target_: Adam
      lr: 1e-3
