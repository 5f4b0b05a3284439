"""`unstall doctor`: tries each step and switch on a stall, which `visit` provokes or `replay` takes from a capture."""
