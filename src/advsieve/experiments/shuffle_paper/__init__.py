"""The ShuffleDetect paper's experiments."""
