# Fine-tunes a language model on a data file: shardwise train finetune data.path=FILE [key=value ...]
engine:
  name: fsdp
  precision: fp32  # on GPUs, bf16

pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
lora:              # lora=null optimizer.lr=2e-5 trains every weight
  r: 16
  lora_alpha: 32
  target_modules: all-linear
quantize: null     # nf4, fp4 or int8 keeps the frozen weights in 4 or 8 bits: QLoRA

steps: 100
batch_size: 8      # over all ranks together
microbatch_size: 2 # on one rank at a time
loss_weight: tokens
clip_norm: 1.0
log_every: 5
checkpoint:
  every: 50
  keep: 1

data:
  _target_: shardwise.demo.Documents
  path: ???
  tokenizer: ${pretrained}
  length: 512
  holdout: 0.05
  packing: ${oc.select:packing,null}  # packing=true puts a microbatch's samples into shared rows
  encoding: null  # UTF-8, or what a byte order mark says
validation:
  every: 25
  data:
    _target_: shardwise.demo.Documents
    path: ${data.path}
    tokenizer: ${data.tokenizer}
    length: ${data.length}
    holdout: ${data.holdout}
    packing: ${data.packing}
    encoding: ${data.encoding}
    split: validation
collate:
  _target_: shardwise.demo.pad
optimizer:
  _target_: torch.optim.AdamW
  lr: 2e-4
  weight_decay: 0.0
scheduler:
  _target_: torch.optim.lr_scheduler.LinearLR
  start_factor: 1.0
  end_factor: 0.1
  total_iters: ${steps}
