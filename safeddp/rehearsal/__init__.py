"""Running a GPU script on CPU ranks. Only `safeddp rehearse` imports this."""
