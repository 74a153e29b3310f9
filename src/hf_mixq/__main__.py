import sys

from hf_mixq.cli import main

sys.exit(main())
