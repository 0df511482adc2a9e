"""Starting ranks, setting each one up, and ending them."""
