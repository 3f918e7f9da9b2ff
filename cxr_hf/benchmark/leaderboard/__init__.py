"""The leaderboard: entries, paired ranking, stored results, the recommended model, and tables."""
