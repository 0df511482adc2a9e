"""Seeding MONAI's random transforms, per rank and per sample."""
