"""Runs on disk: their config, work folder, checkpoints and logs; train, load and plan."""
