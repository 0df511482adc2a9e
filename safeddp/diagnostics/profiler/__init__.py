"""Where the ranks' time goes, and what would make the job faster."""
