"""Gradient reduction in flat buckets, under `ddp`, `oss` and `sharded_ddp`. `reducer.py` has the protocol."""
