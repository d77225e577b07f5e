"""What a model's mask says, read without making it dense."""
