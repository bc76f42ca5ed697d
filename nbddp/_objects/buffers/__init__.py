"""Bulk bytes: how they are named, stored, mapped and moved between devices. Importing these does not import torch."""
