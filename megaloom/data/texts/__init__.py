"""`data.texts`: raw documents, read from any position and tokenised while training."""
