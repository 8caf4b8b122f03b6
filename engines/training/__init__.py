"""What is written once over every parallelism: optimizer binding, clipping, schedulers and averaging."""
