"""Making a training step equal one process's: `sync_loss` and `accumulate`."""
