"""Setting a process up as a rank, and undoing that."""
