"""The types of the reports. docs/formats.md says what each field means. Older files lack the optional ones."""

from typing import Any, NamedTuple, NotRequired, TypedDict

REPORTS = ALLOCATION_FILE, IMATRIX_FILE, REPORT_FILE = (
    "allocation.json",
    "imatrix_report.json",
    "quantization_report.json",
)
ALLOCATION_SCHEMA = "hf_mixq_allocation_v1"
IMATRIX_SCHEMA = "hf_mixq_imatrix_report_v1"
QUANTIZATION_SCHEMA = "hf_mixq_quantization_report_v1"
DRY_RUN_SCHEMA = "hf_mixq_dry_run_v1"
COMPARISON_SCHEMA = "hf_mixq_comparison_v1"

Figures = dict[str, Any]  # a part of a report whose keys depend on the model's task, or on the stage that made it


class Requirements(TypedDict):
    runtimes: list[str]
    vllm_kernels: list[str]
    vllm_version: str | None
    tensor_parallel_sizes: list[int]
    gpus: NotRequired[list[str]]
    rehearsed_in: NotRequired[list[str]]
    exact_context: NotRequired[int | None]


class Uniform(TypedDict):
    scheme: str
    method: str
    bpw: NotRequired[float]
    added_bytes: int
    quality: Figures


class Placement(TypedDict):
    """Describes one way for llama.cpp to serve a file from a card and RAM."""

    card_bytes: int
    ram_bytes: int
    cpu_moe_blocks: int  # the first blocks whose routed experts are in RAM
    cpu_blocks: int  # the first blocks that are in RAM as a whole
    card_read_bytes: int  # the weights that one token reads from the card
    ram_read_bytes: int
    card_bandwidth: int
    ram_bandwidth: int
    tokens_a_second: float
    flags: str


class Serving(TypedDict):
    context_tokens: int
    kv_cache_bytes: int
    total_bytes: int
    working_bytes: NotRequired[int]
    kv_cache: NotRequired[str | None]
    devices: NotRequired[int]  # how many devices serve the model; the byte counts are for each one
    is_requested: NotRequired[bool]  # whether the user set `context`, `target_vram` or `target_ram`
    # The placement that the file was made for. With `target_ram`, the byte counts above are the card's part.
    placement: NotRequired[Placement]
    ram_bytes: NotRequired[int]
    unused_ram_bytes: NotRequired[int]  # what is left of `target_ram`
    card_alone: NotRequired[Placement]
    experts_in_ram: NotRequired[Placement]


class TaskScore(TypedDict):
    task: str
    metric: str
    dataset: str
    shots: int
    examples: int
    value: float
    stderr: float | None
    chat_template: NotRequired[bool]
    float_value: NotRequired[float]
    float_stderr: NotRequired[float | None]


class Summary(TypedDict, total=False):
    hf_mixq_version: str
    base_model: str
    base_revision: str | None
    base_weights: str | None  # a digest of the base model's weights
    # Each module's largest activations, if they are near fp16's limit or past it.
    large_activations: dict[str, list[float]]
    merged_into: dict[str, Any] | None
    config_edited: bool
    offloaded: bool
    remote_code: bool
    command: str
    task: str
    runtime: str
    effort: str
    preset: str | None
    method: str
    scaled_channels: bool
    padded_expert_width: int | None
    changed_vectors: int
    group_size: int
    tensors_ternary: int
    tensors_int8: int
    tensors_total: int
    tensors_quantized: int
    quantized_weights: int
    bpw: float
    whole_file_bpw: float
    source_coding: str | None
    copied_layers: int  # those that keep the values of a quantized source
    source_bytes: int
    result_bytes: int
    float_mb: float
    result_mb: float
    ratio: float
    worst_relative_error: float
    mean_relative_error: float
    mean_zero_fraction: float
    predicted_kl: float | None
    overfit: float | None  # the share of the KL that unlimited text would remove
    quality: Figures | None
    uniform: Uniform | None
    tasks: list[TaskScore]
    measured_later: bool  # whether `quality` was added by `hf-mixq eval`, after the model was saved
    others: list[Figures]  # other people's checkpoints, which `hf-mixq eval` measured beside this one
    max_kl_search: list[Figures]
    serving: Serving | None
    prompt_format: str | None
    warnings: list[str]
    requirements: Requirements
    exported: Figures


class QuantizationReport(TypedDict):
    schema: str
    summary: Summary
    tensors: list[Figures]


class AllocationReport(TypedDict):
    schema: str
    hf_mixq_version: str
    model: str
    runtime: str
    allocator: str
    maps: dict[str, Figures]
    uniform: NotRequired[list[Figures]]


class Reports(NamedTuple):
    """The fields are in the order of the file names in `REPORTS`."""

    allocation: AllocationReport
    imatrix: Figures
    quantization: QuantizationReport

    @property
    def summary(self) -> Summary:
        return self.quantization["summary"]
