"""hf-mixq's own format, which has ternary layers, packed embeddings and any number of rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from hf_mixq.formats.common.format import Prepared
from hf_mixq.formats.common.layout import FORMAT_VERSION, Blueprint, ModelLayout
from hf_mixq.formats.common.runtimes import OWN_MODULES
from hf_mixq.formats.common.table import TableFormat
from hf_mixq.hf.model.structure import with_all_tables, with_towers
from hf_mixq.quant import Runtime
from hf_mixq.spec import OWN, MixqError


class NativeFormat(TableFormat):
    name = OWN
    runtimes = (OWN_MODULES,)
    # Transformers only warns about a quant_method that it doesn't know, and then runs on random weights. With this
    # unusual start to the files' names, it finds no weight files, and so fails instead.
    stem = "model.hf-mixq"
    required = ()
    keeps_tied_copies = False
    usage = "native/usage.md.jinja"

    @classmethod
    def packing_more(cls, blueprint: Blueprint, runtime: Runtime, ways: int | None, unties: bool) -> Prepared:
        model = blueprint.model
        return cls.outline(
            replace(blueprint, structure=with_towers(with_all_tables(blueprint.structure, model), model))
        )

    @classmethod
    def build(cls, layout: ModelLayout) -> Self:
        # In version 1 of our format, "auto_round" means that zero points are stored as they are, and not minus one.
        return cls(cls.table(layout, "auto_round"))

    def config(self, settings: Mapping[str, Any], first_file: str) -> dict[str, Any]:
        return {**settings, "quantization_config": {**self.fields, "weights_file": first_file}}

    def require_valid(self, where: object) -> None:
        super().require_valid(where)
        version = self.provenance.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise MixqError(f"{where} has format version {version!r}. Upgrade hf-mixq.")
