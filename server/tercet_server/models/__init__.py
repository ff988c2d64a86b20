"""The served models: their names and settings, and how they load and unload."""
