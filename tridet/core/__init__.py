"""The structures and the configs that every other package uses."""
