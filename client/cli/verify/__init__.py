"""`skidway verify`: a workload, and a pure checker of what became of it."""
