"""The guard: a small process that alone writes settings, and puts the old ones back when its pipe closes."""
