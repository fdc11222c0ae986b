"""Carries the collectives of compiled CPU programs through shared memory."""
