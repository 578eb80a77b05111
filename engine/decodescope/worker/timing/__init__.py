"""The clocks that time a step, and the stalls that are taken out of it."""
