"""Distributed jobs: the store that ranks share, job-wide stops, and replica comparison."""
