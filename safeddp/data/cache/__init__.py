"""`SharedCacheDataset`: one cache for all of a node's ranks."""
