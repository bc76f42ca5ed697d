"""The fork server and the ranks."""
