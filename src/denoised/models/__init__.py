"""One short file for each family: its graph, its defaults and its markers."""
