"""How much load a server or a model can take: one run at each of several loads."""
