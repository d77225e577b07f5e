"""The second stage: from rules to their live blocks."""
