"""A rank's job: the rendezvous, JAX's world, the compiler pass and the watchdog."""
