"""Running trainers on devices: compilation, memory planning, chunks of updates and signals."""
