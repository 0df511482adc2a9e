"""The `safeddp` command. It imports torch only once the arguments are good, so that --help is quick."""
