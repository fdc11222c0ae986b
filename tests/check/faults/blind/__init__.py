"""Faults in twelve models, two of each kind of parallelism, on which the checker is not tuned.

They are model-written without a look at it, and were marked before any was scored. To keep them a
fair measure, tune on other ones.
"""

from tests.check.faults.blind import captions, chats, critics

FAULTS = captions.FAULTS + critics.FAULTS + chats.FAULTS
