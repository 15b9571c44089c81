"""The command line: ``python -m greenpool soak``."""

import argparse
import sys
from collections.abc import Sequence

from greenpool.testing import command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m greenpool")
    summary = "Put a pool under load, and check its promises as it runs."
    soak = parser.add_subparsers(dest="command", required=True).add_parser(
        "soak",
        help=summary,
        description=summary,
        usage="python -m greenpool soak [target] [options]",
        epilog=command.EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(soak)
    return command.run(soak, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
