"""What an editor can do with a step: break on it, look into it, try it again, and change it."""
