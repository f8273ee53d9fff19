"""What a framework adds to plain arrays. Each part is imported when a call first needs it."""
