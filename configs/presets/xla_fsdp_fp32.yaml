# As fsdp, on the devices of torch_xla, from one process.
engine:
  name: xla_fsdp
  precision: fp32
