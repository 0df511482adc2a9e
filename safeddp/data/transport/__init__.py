"""Carrying batches from DataLoader workers, and datasets to them, through memfds."""
