"""Running a model over many cases, or over one large volume, on all ranks."""
