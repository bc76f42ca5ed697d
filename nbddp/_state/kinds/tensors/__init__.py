"""Where pickles from release 0.1.0 look for the way to rebuild a tensor in a shared record."""

from nbddp._objects.kinds import tensors

_from_buffer = tensors.from_buffer
