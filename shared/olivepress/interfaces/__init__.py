"""What a family, a task and a pass are, and how they are found. Importing this loads nothing heavy."""
