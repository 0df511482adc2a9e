"""Telling where the ranks stand when none of them makes progress."""
