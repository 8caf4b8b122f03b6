"""Reads Hugging Face model folders into shards. transformers is imported only for one of its models."""
