"""Every private name and patch of torch, IPython and the standard library, each under a `Feature` with a probe."""
