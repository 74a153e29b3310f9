"""The arithmetic: quantization types, GPTQ and the knapsack. Nothing here knows of Transformers or of a format."""

from hf_mixq.quant.hessian import add_gram, mirror
from hf_mixq.quant.imported import BitMap, ImportedImatrix
from hf_mixq.quant.layer import MIXTRAL_PROJECTIONS, Layer, SpecialCase, Stack, expert_part, portable_name
from hf_mixq.quant.model import QuantizedLayer, QuantizedModel
from hf_mixq.quant.nearest import round_to_nearest
from hf_mixq.quant.qtensor import Packed, QTensor
from hf_mixq.quant.runtime import USUAL_SPLITS, Runtime, head_split_objection
from hf_mixq.quant.scheme import FLOAT, WORD, Scheme
from hf_mixq.quant.types import parse_scheme
from hf_mixq.quant.types.bitstream import BitPacking
from hf_mixq.quant.types.integer import Integer
