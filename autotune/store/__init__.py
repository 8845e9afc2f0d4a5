"""Studies, trials and recommendations on disk: plain Optuna studies with our records in their attributes."""
