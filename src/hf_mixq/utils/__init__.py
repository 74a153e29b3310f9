"""Plumbing that knows nothing of quantization."""

from hf_mixq.utils.cache import Entry, cache_root, new_entry, open_entry, open_in_all
from hf_mixq.utils.cpu_matmul import fast_matmuls
from hf_mixq.utils.devices import cuda_precision, preserved_randomness
from hf_mixq.utils.distributed import ProcessGroup
from hf_mixq.utils.grouping import grouped
from hf_mixq.utils.io import (
    file_digest,
    fingerprint,
    read_json,
    read_text,
    replacing,
    require_file,
    require_schema,
    scratch_path,
    to_json,
    write_files,
    write_text,
)
from hf_mixq.utils.patterns import compiled
from hf_mixq.utils.progress import track
from hf_mixq.utils.shards import LazyTensor, StoredTensor, TensorInfo, read_headers, weight_files
