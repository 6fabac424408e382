"""Faults that a rank of a test brings on itself."""

import itertools
import signal

import fluidic_expert_fabric as fef


def die(*_):
    signal.raise_signal(signal.SIGKILL)


def kill_inside_a_layer(model, call=0):
    """At that batch of served rows from now, which it has taken and not yet answered."""
    table, calls = fef.fabric_of(model).exchange.directory, itertools.count()
    refusal = table.refusal
    table.may_refuse = lambda: True
    table.refusal = lambda banks: die() if next(calls) == call else refusal(banks)


def serve_before_the_end(model):
    """A barrier after which a fault ends the job. A slow rank may still be in it then, and its next call raises too."""
    try:
        fef.serve(model)
    except fef.RankLost as error:
        assert error.fatal, error


def until_done(function, *arguments, **keywords):
    """The first call in step after a loss raises."""
    try:
        return function(*arguments, **keywords)
    except fef.RankLost as error:
        assert not error.fatal, error
        return function(*arguments, **keywords)
