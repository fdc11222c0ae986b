"""The launcher of a job whose ranks may leave and join."""
