"""The parts that families are made of. Each loads its weights, and states its caches."""
