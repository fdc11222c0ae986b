"""The faults on which the checker was tuned. Those of `blind` stay apart, to measure it."""

from tests.check.faults import (
    basic,
    decoders,
    encoders,
    lookups,
    mixtures,
    policy,
    recurrence,
    regressions,
    reported,
    routes,
    sampling,
    schedules,
    solvers,
    turns,
    varied,
    waves,
)

_LISTS = basic, reported, routes, recurrence, sampling, policy, solvers, waves, mixtures
_LISTS += varied, schedules, encoders, regressions, decoders, turns, lookups
FAULTS = [fault for each in _LISTS for fault in each.FAULTS]
