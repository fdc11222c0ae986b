"""The faults on which the checker was tuned. Those of `blind` stay apart, to measure it."""

from tests.check.faults import (
    basic,
    mixtures,
    policy,
    recurrence,
    reported,
    routes,
    sampling,
    schedules,
    solvers,
    varied,
    waves,
)

_LISTS = basic, reported, routes, recurrence, sampling, policy, solvers, waves, mixtures
FAULTS = [fault for each in (*_LISTS, varied, schedules) for fault in each.FAULTS]
