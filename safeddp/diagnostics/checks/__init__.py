"""Checks that the ranks train one model on different data."""
