"""A folder for each paper and the leaderboard: its run, its published figures and its tables."""
