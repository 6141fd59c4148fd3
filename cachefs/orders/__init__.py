"""Where an order of files comes from. All of it runs in the client's process, not the daemon."""
