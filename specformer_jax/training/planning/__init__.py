"""Before a run: its settings, its memory and time, and what it would be refused for."""
