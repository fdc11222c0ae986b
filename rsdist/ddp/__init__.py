"""Data-parallel training: one gradient reducer, and an adapter for each kind of model."""
