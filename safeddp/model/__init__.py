"""Plain inputs, synchronized batch norm and prepare()."""
