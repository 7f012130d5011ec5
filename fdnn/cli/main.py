"""The `fdnn` command."""

import gc
import sys
import warnings
from collections.abc import Sequence

from ..errors import FDNNError
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    # Pillow warns about corrupt metadata, which is skipped, and about sizes that get an error of their own.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        # Importing PyTorch creates many objects and no garbage. Frozen, they are not traversed again, not even at exit.
        gc.disable()
        from .commands import COMMANDS

        if argv is None:
            gc.freeze()
        gc.enable()
        return COMMANDS[args.command](args) or 0
    except (FDNNError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
