# Probe: give the value that came with each key
include: induction
task: associative_recall
