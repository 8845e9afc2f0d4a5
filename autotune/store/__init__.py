"""Stores studies, trials and recommendations, as plain Optuna studies with our records in their attributes."""
