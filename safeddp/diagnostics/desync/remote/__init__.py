"""Comparing collectives and finding lost ranks over TCP, where the ranks have no common supervisor."""
