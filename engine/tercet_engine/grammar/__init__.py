"""Holds replies to a form, with llguidance: written, compiled, and then followed at each step."""
