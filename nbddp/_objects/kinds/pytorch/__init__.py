"""Kinds for those of torch's objects that pickle refuses, or copies without what they share."""
