"""Audio: from a file to windows of features, and Whisper's rules for choosing tokens."""
