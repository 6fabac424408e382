"""The `fluidic` command.

It lies beside the library, whose import takes seconds, so that help, bad flags and Ctrl-C answer at once.
"""

import sys

from fluidic_cli._arguments import is_started_alone, parse
from fluidic_cli._launch import join_job, start_ranks, take_seat
from fng.local import launched

__all__ = ["main"]


def main() -> int:
    arguments = parse(sys.argv[1:])
    if is_started_alone(arguments):
        take_seat(arguments)
    try:
        return join_job(arguments) if launched() else start_ranks(arguments, sys.argv[1:])
    except KeyboardInterrupt:
        print("\nfluidic: interrupted", file=sys.stderr)
        return 130
