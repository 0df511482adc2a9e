"""The collectives that a script calls: `gather`, `reduce`, `broadcast` and `main_first`."""
