"""`ddp`: whole replicas. The sharding engines build on it."""
