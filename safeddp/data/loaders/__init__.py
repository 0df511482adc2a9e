"""`train_loader` and `eval_loader`, with their samplers."""
