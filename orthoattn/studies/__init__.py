"""Arms × seeds, from a YAML file to paired statistics, verdicts and a report."""
