"""The variables that the notebook shares with its ranks."""
