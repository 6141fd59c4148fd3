"""What is kept in the store, and the room for it."""
