"""Which samples come when: every kind of order, users' samplers included, and places within them."""
