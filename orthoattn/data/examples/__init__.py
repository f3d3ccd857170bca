"""Data that comes one example at a time: labelled text, sentence pairs, images and sound."""
