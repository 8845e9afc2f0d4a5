"""Reads the store and the models, to move results around and to explain them."""
