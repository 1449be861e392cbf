"""Any decoder that transformers builds, under our parallelism. Nothing here knows a model by its name."""
