# A small byte-level GPT: shardwise train gpt [key=value ...]
engine:
  name: sharded_ddp
  precision: fp32

host: plain      # plain, lightning or catalyst
devices: auto    # every GPU, else 2 CPU ranks
output: null     # a new folder under runs/

steps: 300
batch_size: 24   # over all ranks together
clip_norm: 1.0
seed: 0
log_every: 10
checkpoint:
  every: 100
  keep: 2

model:
  _target_: shardwise.demo.gpt
  blocks: 3
  width: 96
  heads: 4
  context: 64
data:
  _target_: shardwise.demo.TextBytes
  path: null     # the reference manual that ships with Python
  context: ${model.context}
loss:
  _target_: shardwise.demo.next_byte_loss
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.005
  betas: [0.9, 0.95]
  weight_decay: 0.01
sample:
  _target_: shardwise.demo.sample
  context: ${model.context}
  prompt: "The "
  length: 200
  temperature: 0.7
