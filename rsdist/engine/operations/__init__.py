"""Each operation, written once above the backends. Ranks here count within the group."""
