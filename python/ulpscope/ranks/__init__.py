"""A job of many processes: their side channel, their stops, and whether they agree."""
