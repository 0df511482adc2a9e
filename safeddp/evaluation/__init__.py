"""Joining what the ranks computed."""
