"""Hugging Face's Trainer and accelerate's loops on any data-parallel engine."""
