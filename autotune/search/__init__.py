"""The one loop: ask for a setting, measure it, tell the study, and confirm the winner."""
