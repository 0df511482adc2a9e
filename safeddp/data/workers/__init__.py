"""DataLoader workers: how they start, fail and react to signals."""
