"""The options, the settings that they resolve to, and the reports' types.

Nothing here imports torch, so `--help` and a mistyped option are answered at once.
"""

from hf_mixq.spec.errors import MixqError, first_line, listing, note, suggest, warn
from hf_mixq.spec.names import GROUP_SIZES, OWN, STOCK
from hf_mixq.spec.options import OPTIONS, Options
from hf_mixq.spec.reports import REPORT_FILE, Figures, Reports, Summary
from hf_mixq.spec.resolving import resolve
from hf_mixq.spec.roles import role_of
from hf_mixq.spec.settings import Settings, Target
from hf_mixq.spec.sizes import format_size, parse_size
from hf_mixq.spec.version import __version__
