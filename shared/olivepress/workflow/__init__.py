"""From a recipe's configs to Olive's output."""
