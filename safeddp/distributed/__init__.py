"""Which rank this is, and the collectives: safeddp's own, and those that a script calls."""
