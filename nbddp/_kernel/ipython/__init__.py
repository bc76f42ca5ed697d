"""The magics, and the hooks on plain cells. Runs in the kernel. Unloading the extension undoes all of it."""
