engine: sharded_ddp
rate: 0.1
steps: 8
batch_size: 7
clip_norm: 0.5
log_every: 1
checkpoint: {every: 3}
model: {_target_: tests.cli.task.net}
data: {_target_: tests.cli.task.Points}
loss: {_target_: tests.cli.task.Loss}
optimizer: {_target_: torch.optim.SGD, lr: "${rate}", momentum: 0.9, weight_decay: 0.01}
scheduler: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 2, gamma: 0.7}
sample: {_target_: tests.cli.task.describe, name: total}
