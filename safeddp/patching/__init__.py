"""Changing other libraries: the registry of protections, and the means to apply and undo them."""
