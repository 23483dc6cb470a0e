import sys

from ringattn_nn.cli import main

sys.exit(main())
