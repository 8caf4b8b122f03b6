"""Engines from YAML."""
