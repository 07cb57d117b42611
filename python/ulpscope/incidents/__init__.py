"""What an incident is worked out from: failures, signals, stalls, restores and quorums."""
