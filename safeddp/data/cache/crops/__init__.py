"""Serving MONAI's random crops from a cached volume without reading the rest of it."""
