"""What a row knows of other rows: the events before it, and the list that it was shown in."""
