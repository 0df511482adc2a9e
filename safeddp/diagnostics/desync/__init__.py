"""Recording each rank's collectives, comparing the ranks, and saying how they disagree."""
