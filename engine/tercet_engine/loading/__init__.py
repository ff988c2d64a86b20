"""From a name and some options to a model that is ready to step. All of it blocks."""
