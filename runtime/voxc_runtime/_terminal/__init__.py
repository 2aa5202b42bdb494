"""What every command shares: messages, signals, and checks on where results go."""
