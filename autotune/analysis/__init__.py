"""Answers questions about a machine, a job or stored studies, without tuning anything."""
