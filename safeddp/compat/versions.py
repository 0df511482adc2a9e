"""The oldest and the newest supported version of each library."""

SUPPORTED = {"torch": ((2, 8), (2, 14)), "monai": ((1, 5), (1, 6))}
