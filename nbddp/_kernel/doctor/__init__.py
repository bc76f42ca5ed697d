"""`%ddp doctor`: checks of this machine, and of a real pool on it."""
