"""`skidway verify --transactions`: writes in transactions, copies that exactly once, and checks both topics."""
