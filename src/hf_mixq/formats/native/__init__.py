"""hf-mixq's own format: auto-round's, with ternary layers, packed embeddings and any number of rows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from hf_mixq.quant.scheme import Scheme
from hf_mixq_spec.errors import MixqError
from hf_mixq.formats.auto_round.format import AutoRoundFormat
from hf_mixq.formats.common.format import FORMAT_VERSION
from hf_mixq.formats.common.runtimes import Runtime
from hf_mixq.utils.shards import LazyTensor, write_shards


class NativeFormat(AutoRoundFormat):
    name = "hf-mixq"
    # Transformers only warns about a quant_method that it doesn't know, and runs on random weights. It can't find this.
    stem = "model.hf-mixq"
    required = tags = ()
    keeps_tied_copies = False
    needs = "This is hf-mixq's native format. It needs hf-mixq, and **vLLM can't load it**."
    imports = "import hf_mixq  # registers the format"

    @staticmethod
    def _layout_for(schemes: Mapping[str, Scheme]) -> str:
        return "auto_round"

    def without_prefix(self, stack: str, prefix: str) -> Self:
        return self  # our loader goes by the stored names

    def require_valid(self, where: object) -> None:
        super().require_valid(where)
        if (version := self.provenance.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise MixqError(f"{where} has format version {version!r}. Upgrade hf-mixq.")

    def write(self, folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int) -> dict[str, Any]:
        return {**self.fields, "weights_file": write_shards(folder, tensors, self.stem, shard_bytes)}

    def config_faults(self, runtime: Runtime) -> Iterator[str]:
        if self.name not in runtime.formats:
            yield "this is the native format, which only loads with hf-mixq"
        yield from super().config_faults(runtime)
