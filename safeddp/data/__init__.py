"""Loaders, and the limits that they run into."""
