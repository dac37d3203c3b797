"""What each command of the protocol does, one module for each family."""
