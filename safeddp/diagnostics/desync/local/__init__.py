"""Recording this rank's collectives, and comparing them with its node's other ranks through shared memory."""
