"""Code that torch keeps outside Python: TorchScript programs, and the operators of its dispatcher."""
