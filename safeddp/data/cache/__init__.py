"""`SharedCacheDataset`: one cache for all of a node's ranks, or for all runs on disk."""

NAME = "SharedCacheDataset()"
