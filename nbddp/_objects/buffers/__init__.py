"""Bulk bytes: how they are named, stored, mapped and moved between devices."""
