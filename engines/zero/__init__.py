"""`oss` and `sharded_ddp`: ZeRO stages 1 and 2."""
