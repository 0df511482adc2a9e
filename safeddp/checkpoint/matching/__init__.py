"""Matching a checkpoint's entries and keys to a model's."""
