"""The settings that a search may try: grids, stages, presets and space files."""
