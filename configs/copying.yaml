# Probe: write a random sequence out again
include: induction
task: copying
