engine: sharded_ddp
steps: 5
batch_size: 10
loss_weight: tokens
log_every: 1
model: {_target_: tests.cli.language.Model}
data: {_target_: tests.cli.language.sentences, count: 17, seed: 0}
validation:
  data: {_target_: tests.cli.language.sentences, count: 11, seed: 1}
  every: 1
collate: {_target_: shardwise.demo.pad}
optimizer: {_target_: torch.optim.SGD, lr: 0.9, momentum: 0.9}
