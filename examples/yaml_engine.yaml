engine:
  name: ${oc.env:ENGINE,sharded_ddp}
  precision: bf16
  scaler:  # used under fp16 only
    init_scale: 256
