"""The calls that a training script makes. Trouble is one warning here, never an exception, unless `strict`."""
