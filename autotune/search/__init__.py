"""The search algorithm alone: which setting to try next, when to stop, and whether a gain is proved.

It knows nothing of processes, files or databases. It gets its measurements from a `TrialRunner`.
"""
