"""The networks that a recipe's `architecture` names."""
