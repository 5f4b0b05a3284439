"""`unstall doctor`: provokes a stall on the user's own upstream, and tries each step and switch on it."""
