"""The user's own modules: noticing edits, reloading them, and sending them to other machines."""
