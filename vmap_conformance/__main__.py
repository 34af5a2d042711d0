import sys

from vmap_conformance.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
