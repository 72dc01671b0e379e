"""Everything about models, and nothing about Ray. Start with recipe.py."""
