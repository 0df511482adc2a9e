"""The cache of `SharedCacheDataset(cache_dir=...)`: one file for each case, named by all that it depends on."""
