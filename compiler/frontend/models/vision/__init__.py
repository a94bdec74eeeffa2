"""Vision towers: each family's description, and the graph that is built from one."""
