"""The way out of the trainer: the run record and the socket. Nothing here imports torch."""
