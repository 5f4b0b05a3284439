"""Real clients, and a real LiteLLM, against unstall. `scripts/test-clients` installs them and runs these tests."""
