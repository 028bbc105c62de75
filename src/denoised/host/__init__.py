"""The machine: its processors, cards, limits and memory, and the calls of its system."""
