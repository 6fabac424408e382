"""The `fluidic` command.

It lies beside the library, whose import takes seconds, so that help, bad flags and Ctrl-C answer at once.
"""

import io
import sys

from fluidic_cli._arguments import is_started_alone, parse
from fluidic_cli._launch import join_job, start_ranks, take_seat
from fng.local import launched

__all__ = ["main"]


def main() -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # Ranks share these. Unbuffered, as under torchrun, one's text could land before another's line break.
            stream.reconfigure(line_buffering=True, write_through=False, errors="backslashreplace")
    arguments = parse(sys.argv[1:])
    if is_started_alone(arguments):
        take_seat(arguments)
    try:
        return join_job(arguments) if launched() else start_ranks(arguments, sys.argv[1:])
    except KeyboardInterrupt:
        print("\nfluidic: interrupted", file=sys.stderr)
        return 130
