import sys

from kfp_trainjob.client.cli.main import main

sys.exit(main())
