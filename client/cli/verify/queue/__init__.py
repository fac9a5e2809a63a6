"""`skidway verify --queue`: runs numbered tasks on worker processes that it kills, and checks what became of each."""
