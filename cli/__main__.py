import sys

from kfp_trainjob.cli.main import main

sys.exit(main())
