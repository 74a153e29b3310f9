"""The options, the settings that they resolve to, and the reports' types.

It stands outside `hf_mixq` because importing that registers the quantizers with Transformers, which takes seconds.
Nothing here imports torch, so `--help` and a mistyped option are answered at once.
"""

from hf_mixq_spec.errors import MixqError, first_line, listing, note, suggest, warn
from hf_mixq_spec.names import GROUP_SIZES, OWN, STOCK
from hf_mixq_spec.options import OPTIONS, Options
from hf_mixq_spec.reports import REPORT_FILE, Figures, Reports, Summary
from hf_mixq_spec.roles import role_of
from hf_mixq_spec.settings import Settings, Target, resolve
from hf_mixq_spec.sizes import format_size, parse_size
from hf_mixq_spec.version import __version__
