"""What the runtime asks of the operating system. Nothing outside this folder knows which one it is on."""
