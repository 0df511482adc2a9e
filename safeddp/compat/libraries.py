"""The private names of MONAI, torchmetrics and Ignite. Each library is imported only when one of its names is used."""

from safeddp.compat.private import Private
from safeddp.compat.torch_loaders import SHARED_CACHE

_CACHE = "monai.data:CacheDataset."
fill_cache = Private(f"{_CACHE}_fill_cache", SHARED_CACHE)
load_cache_item = Private(f"{_CACHE}_load_cache_item", SHARED_CACHE)
transform_item = Private(f"{_CACHE}_transform", SHARED_CACHE)
cached_items = Private(f"{_CACHE}_cache", SHARED_CACHE)
cache_keys = Private(f"{_CACHE}_hash_keys", SHARED_CACHE)
drawn_slices = Private("monai.transforms:RandSpatialCrop._slices", SHARED_CACHE)

metric_buffers = Private("monai.metrics:Cumulative._buffers", "aggregate", "saving a running metric")
synced_buffers = Private("monai.metrics:Cumulative._synced_tensors", "aggregate")
buffers_are_synced = Private("monai.metrics:Cumulative._synced", "aggregate")

_METRIC = "torchmetrics.metric:Metric."
default_states = Private(f"{_METRIC}_defaults", "metric_states", "aggregate")
state_reductions = Private(f"{_METRIC}_reductions", "metric_states", "aggregate")
sync_states = Private(f"{_METRIC}_sync_dist", "metric_states", "aggregate")
computed_value = Private(f"{_METRIC}_computed", "aggregate")
should_sync = Private(f"{_METRIC}_to_sync", "aggregate")
states_are_synced = Private(f"{_METRIC}_is_synced", "aggregate")

_MODEL = "ignite.distributed.comp_models.native:_NativeDistModel."
find_local_rank = Private(f"{_MODEL}_identify_local_rank", "ignite_rank")
count_local_ranks = Private(f"{_MODEL}_compute_nproc_per_node", "ignite_rank")
local_rank = Private(f"{_MODEL}_local_rank", "ignite_rank")
epoch_result = Private("ignite.metrics:EpochMetric._result", "aggregate")
