"""IR in, IR out. A pass matches the graph, never a model's name."""
