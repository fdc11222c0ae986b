"""Pure building blocks of a training step on several devices."""

import sys

from rsdist.training import optimizer_states

# Released pickles look for the states in these modules.
sys.modules[f"{__name__}.shards"] = sys.modules[f"{__name__}.slow_links"] = optimizer_states
