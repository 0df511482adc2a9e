"""Checks that the ranks train one model on different data. One observer tells all of them what the script does."""
