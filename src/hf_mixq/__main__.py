import sys

from hf_mixq_cli import main

sys.exit(main())
