"""The pure parts of training: state, optimizer, step. Nothing here reads or writes a file."""
