"""`TuningCallback` for Keras 3, Lightning and the Hugging Face Trainer. Each takes the options of `autotune.tuning`."""
