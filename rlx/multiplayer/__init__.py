"""Games: simultaneous moves, opponents, and the parts of an update that have a player axis."""
