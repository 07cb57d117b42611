"""Records the evidence for incidents: failures, signals, stalls, restores and quorums."""
