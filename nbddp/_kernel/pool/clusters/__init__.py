"""Launchers for several machines. Runs in the kernel.

ipyparallel, Ray and cryptography are optional, so the modules that need them are imported only when asked for.
"""
