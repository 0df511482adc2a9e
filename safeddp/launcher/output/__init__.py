"""What the ranks print and log."""
