# @package _global_
config:
  CHECKPOINT:
    DIR: ${hydra:runtime.cwd}
  TRAINER:
    TRAIN_STEP_NAME: standard_train_step
  MODEL:
    TRUNK:
      NAME: resnet
    SYNC_BN_CONFIG:
      CONVERT_BN_TO_SYNC_BN: True
      SYNC_BN_TYPE: apex
    AMP_PARAMS:
      USE_AMP: True
      AMP_TYPE: apex
      AMP_ARGS: {"opt_level": "O1"}
  OPTIMIZER:
    name: zero
    base_optimizer:
      name: sgd
      momentum: 0.9
