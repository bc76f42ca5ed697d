"""Errors and notices in words: each names the cause and the cure. Nothing here changes any state."""
