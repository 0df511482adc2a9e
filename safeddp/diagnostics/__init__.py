"""Naming what goes wrong. One observer tells the checks, the profiler and the stall notice what a rank does."""
